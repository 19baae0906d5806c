"""Tag recommendation."""

from ._recommender import TagRecommender

__all__ = ["TagRecommender"]
