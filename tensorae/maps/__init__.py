"""Self-organising maps, and the clustering of their nodes."""

from ._descriptions import ClusterTable, describe_clusters
from ._som import SelfOrganizingMap
from ._two_level import TwoLevelClustering

__all__ = ["ClusterTable", "SelfOrganizingMap", "TwoLevelClustering", "describe_clusters"]
