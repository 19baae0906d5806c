"""Self-organising maps."""

from ._som import SelfOrganizingMap

__all__ = ["SelfOrganizingMap"]
