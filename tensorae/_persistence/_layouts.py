"""What is stored of each kind of model. These names are the format: a new one needs a new version.

To add an estimator, list its fitted attributes here. Fields are read in order.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import BaseEstimator

from .._input import Array
from ..algebra import TensorMetric
from ..features import DiffusionMap, HybridFeatures, LanczosSVD
from ..features._hybrid import BLOCKS
from ..features._neighbours import CelledPoints, SparsePoints
from ..features._outliers import Ball
from ..features._weighting import TfIdf
from ..maps import SelfOrganizingMap, TwoLevelClustering
from ..maps._lattice import Lattice
from ..networks import PatchAutoencoder, TensorAutoencoder, TensorClassifier
from ..networks._geometry import Geometry
from ..networks._kernel_head import GaussianKernel, KernelHead
from ..networks._patch_features import PatchFeatures
from ..recommend import TagRecommender
from ..represent import (
    AudioTensorizer,
    FusedTensorizer,
    ImageTensorizer,
    VideoTensorizer,
    XMLTensorizer,
)
from ..represent._tensorizer import Tensorizer
from ._fields import (
    FLAG,
    LOSS,
    SAMPLES,
    Field,
    Layout,
    Sizes,
    array,
    fitted,
    floats,
    indices,
    listed,
    mapping,
    named,
    number,
    one_of,
    optional,
    read_all,
    record,
    require,
    scalar,
    shape,
    table,
    whole,
    with_derived,
)
from ._networks import HISTORY, STACK

# ---- Networks ----


def _finish_autoencoder(model: TensorAutoencoder) -> None:
    layers, widths = model._stack.layers, list(map(math.prod, model._unrolled_shapes()))
    require(widths == [layers[0].n_inputs, *(layer.n_outputs for layer in layers)], "wrong layers")
    require(model.metric_.shape == model.sample_shape_, "the metric is for another shape")
    require(len(set(map(type, layers))) == 1, "has layers of two kinds")


def _geometry(**parts: Any) -> Geometry:
    geometry = Geometry(**{name: tuple(part) for name, part in parts.items()})
    for length, side, step, n_cells, is_channel in zip(*vars(geometry).values(), strict=True):
        fits = side == length if is_channel else side <= length
        require(fits and n_cells <= (length - side) // step + 1, "does not fit the samples")
    require(not all(geometry.is_channel), "has no mode to slide along")
    return geometry


def _finish_patches(model: PatchAutoencoder) -> None:
    geometry, (half, size) = model._geometry, model._filters.shape
    modes = zip(geometry.sample_shape, geometry.is_channel, strict=True)
    per_channel = tuple(length if is_channel else 1 for length, is_channel in modes)
    require(geometry.sample_shape == model.sample_shape_, "the patches are for another shape")
    require(model.offset_.shape == model.scale_.shape == per_channel, "has other channels")
    require(np.isfinite(model.offset_).all() and (model.scale_ > 0).all(), "has an odd scaling")
    require(model.autoencoder_.sample_shape_ == geometry.patch_shape, "has other patches")
    require(size == math.prod(geometry.patch_shape), "has filters of another size")
    require(model.autoencoder_.hidden_shapes_ == [(half,)], "has other filters")
    require((len(model._biases) + 1) // 2 == half, "a filter has no bias")
    require(model._filters.dtype == model._dtype, "has filters in another precision")
    with_derived(model)


def _finish_classifier(model: TensorClassifier) -> None:
    head, features, encoders = model._head, model._features, model.encoders_
    kind = TensorAutoencoder if features is None else PatchAutoencoder
    n_inputs = math.prod(model.sample_shape_) if features is None else len(features.factor)
    if features is not None:
        features.encoders = encoders
    require(encoders and all(type(encoder) is kind for encoder in encoders), "wrong encoders")
    require(features is None or n_inputs == model._n_features_out, "wrong features")
    if isinstance(head, KernelHead):
        require(features is not None, "has a kernel without features")
        ends = head.kernel.centres.shape[1], len(head.biases)
    else:
        require(len(head.layers) > 1, "has no hidden layer")
        ends = head.layers[0].n_inputs, head.layers[-1].n_outputs
    require(ends == (n_inputs, len(model.classes_)), "wrong layers")


_FLOAT_TYPE = Field(
    lambda name, sizes: np.dtype(one_of("float32", "float64").read(name, sizes)),
    lambda dtype: dtype.name,
)
_AUTOENCODER = {
    **SAMPLES,
    "hidden_shapes_": listed(shape()),
    "metric_": scalar(TensorMetric),
    "_stack": STACK,
    "_input_dtype": _FLOAT_TYPE,
    "_seed": whole(0, 2**32),
    "_n_online_steps": whole(),
    "history_": listed(HISTORY),
}
_LENGTHS = dict.fromkeys(("sample_shape", "patch_shape", "stride", "cells"), shape())
_PATCHES = {
    **SAMPLES,
    "_geometry": record(_geometry, **_LENGTHS, is_channel=listed(FLAG)),
    "offset_": scalar(np.ndarray, lambda offset: offset.dtype == np.float64),
    "scale_": scalar(np.ndarray, lambda scale: scale.dtype == np.float64),
    "_contrast_floor": optional(number(0, 1e30)),
    "_patch_mean": floats("patch"),
    "_covariance": floats("patch", "patch"),
    "_whitening": optional(floats("patch", "patch")),
    "autoencoder_": fitted(TensorAutoencoder),
    "_dtype": _FLOAT_TYPE,
    "_filters": floats("pairs", "patch", dtype="weights' type"),
    "_biases": floats("filters", dtype="weights' type"),
    "_seed": whole(0, 2**32),
    "_n_draws": whole(),
}
_KERNEL_HEAD = record(
    KernelHead,
    kernel=record(GaussianKernel, centres=array("centres", "features", kinds="u")),
    coefficients=floats("centres", "classes"),
    biases=floats("classes"),
)
_CLASSIFIER = {
    **SAMPLES,
    "classes_": array("classes"),
    "encoders_": listed(fitted(TensorAutoencoder, PatchAutoencoder, reads="sample")),
    "_features": optional(
        record(
            partial(PatchFeatures, []),
            is_mirrored=FLAG,
            offset=floats("features", dtype="features' type"),
            factor=floats("features", dtype="features' type"),
        )
    ),
    "_head": Field(
        lambda stored, sizes: (_KERNEL_HEAD if "kernel" in stored else STACK).read(stored, sizes),
        lambda head: (_KERNEL_HEAD if isinstance(head, KernelHead) else STACK).write(head),
    ),
    "regularization_": mapping(one_of("ridge", "noise", "dropout"), number()),
    "loss_curve_": listed(LOSS),
}

# ---- Features ----

_SVD = {
    **SAMPLES,
    "components_": floats("components", "elements", dtype="result type"),
    "singular_values_": array("components", kinds="f"),
    "explained_variance_": array("components", kinds="f"),
    "explained_variance_ratio_": array("components", kinds="f"),
    "mean_": floats("elements"),
    "scale_": floats("elements", above=0),
    "_unit": scalar(float, lambda unit: 0 < unit < math.inf),
    "_output_scale": floats("components"),
}


def _write_points(index: CelledPoints | SparsePoints) -> dict[str, Any]:
    """In the input's units. Dense points lie cell after cell."""
    if isinstance(index, SparsePoints):
        return {"points": index.points}
    points, centres = (
        a[:, : index.n_columns] / index.factor for a in (index.points, index.centres)
    )
    cells = {"centres": centres, "cell_sizes": np.diff(index.starts)}
    return {"points": points, **cells, "node_of_point": index.order, "reach": index.reach}


def _read_points(stored: dict[str, Any], sizes: Sizes) -> CelledPoints | SparsePoints:
    if sp.issparse(stored["points"]):
        return SparsePoints(**read_all({"points": table("nodes", "elements")}, stored, sizes))
    fields = {
        "points": floats("nodes", "elements"),
        "centres": floats("cells", "elements"),
        "cell_sizes": indices("cells"),
        "node_of_point": indices("nodes", below="nodes"),
        "reach": number(0.01, 1),
    }
    points, centres, counts, order, reach = read_all(fields, stored, sizes).values()
    require(max(np.abs(points).max(), np.abs(centres).max()) <= 1e150, "are too large")
    require(counts.max() <= len(points) == counts.sum(), "do not fill their cells")
    require(np.bincount(order).max() == 1, "are not in an order")
    return CelledPoints.from_cells(points, centres, counts, order, reach)


def _finish_diffusion(model: DiffusionMap) -> None:
    index, firsts = model._index, np.unique(model.node_of_sample_, return_index=True)[1]
    require(len(firsts) == len(index.order), "a node has no sample")
    fewest = len(firsts) if isinstance(index, SparsePoints) else np.diff(index.starts).min()
    require(model._n_neighbors < fewest, "has too few points for its neighbours")
    index.recall = model.neighbor_recall_
    model._place_of_node, model._sample_of_place = np.argsort(index.order), firsts[index.order]


_DIFFUSION = {
    **SAMPLES,
    "_index": Field(_read_points, _write_points),
    "_links": table("nodes", "nodes"),
    "_widths": floats("nodes", above=0),
    "_pull": floats("nodes", above=0),
    "_is_local": FLAG,
    "_n_neighbors": whole(1),
    "_t": number(),
    "node_of_sample_": indices("samples", below="nodes"),
    "landmarks_": optional(indices("samples")),
    "embedding_": floats("samples", "components"),
    "eigenvalues_": floats("components"),
    "n_connected_components_": whole(1),
    "neighbor_recall_": number(0, 1),
}


def _finish_hybrid(model: HybridFeatures) -> None:
    needed = {"tfidf": model._tfidf, "std": model._factors, None: ()}[model.normalization_]
    require(needed is not None, "the normalization lacks its weights")
    parts = {name: part for name in BLOCKS if (part := getattr(model, f"{name}_")) is not None}
    require(list(parts) == list(model.blocks_), "its parts are not its blocks")
    require(len(parts) == len(model._block_factors) == len(model._balls), "a block has no weight")
    require("svd" in parts or not model._is_chained, "there is no SVD to chain to")
    start = 0
    for name, span in model.blocks_.items():
        require(span == slice(start, start + parts[name]._n_features_out), "a block is misplaced")
        start = span.stop
    require(start == len(model._means), "the blocks are of another width")


_TRANSFORMER = optional(fitted(BaseEstimator))
_HYBRID = {
    **SAMPLES,
    "normalization_": optional(one_of("tfidf", "std")),
    "_tfidf": optional(record(TfIdf, idf=floats("elements"))),
    "_factors": optional(floats("elements")),
    "_unit_rows": FLAG,
    "_is_chained": FLAG,
    **{f"{name}_": _TRANSFORMER for name in BLOCKS},
    "blocks_": mapping(
        one_of(*BLOCKS), record(lambda start, stop: slice(start, stop), start=whole(), stop=whole())
    ),
    "_balls": listed(optional(record(Ball, centre=floats("?"), radius=number(1e-300)))),
    "_means": floats("features"),
    "_block_factors": floats("blocks"),
}

# ---- Maps ----


def _read_memory(stored: list[Array], sizes: Sizes) -> tuple[Array, ...]:
    """Each node's sum of samples and its weight: one column, or one for each element."""
    require(len(stored) == 2, "must be sums and weights")
    for part in stored:
        floats("nodes", "?").read(part, sizes)
        require(part.shape[1] in (1, sizes["elements"]), "is of another width")
    return tuple(stored)


def _finish_som(model: SelfOrganizingMap) -> None:
    lattice, metric = model._lattice, model._metric
    require(lattice.n_nodes == len(model._prototypes), "the lattice is of another size")
    require(
        metric is None or metric.shape == model.sample_shape_, "the metric is for another shape"
    )
    model.shape_, model.positions_ = (lattice.n_rows, lattice.n_columns), lattice.positions()
    with_derived(model)


_SOM = {
    **SAMPLES,
    "_prototypes": floats("nodes", "elements"),
    "_lattice": record(
        Lattice, n_rows=whole(1), n_columns=whole(1), is_hexagonal=FLAG, is_toroidal=FLAG
    ),
    "_metric": optional(scalar(TensorMetric)),
    "_mean": floats("elements"),
    "_lowest": floats("elements"),
    "_highest": floats("elements"),
    "_memory": Field(_read_memory, list),
    "_n_rows_remembered": whole(),
    "_n_epochs_done": whole(),
    "labels_": indices("samples", below="nodes"),
    "hits_": array("nodes", kinds="if"),
    "loss_curve_": listed(LOSS),
}


def _read_map(som: SelfOrganizingMap, sizes: Sizes) -> SelfOrganizingMap:
    fitted(SelfOrganizingMap, reads="sample").read(som, sizes)
    sizes.update(nodes=len(som.hits_), samples=len(som.labels_))
    return som


def _finish_clustering(model: TwoLevelClustering) -> None:
    tree, n = model.linkage_matrix_, len(model.leaf_nodes_)
    require(tree.shape == (n - 1, 4), "the hierarchy is of another size")
    children, counts = tree[:, :2], np.append(np.ones(n), tree[:, 3])
    is_tree = np.array_equal(np.sort(children, None), np.arange(2 * n - 2))
    require(is_tree and (n + np.arange(n - 1) > children.T).all(), "the hierarchy is no tree")
    require((counts[children.astype(np.intp)].sum(axis=1) == tree[:, 3]).all(), "it is miscounted")
    model.labels_ = model.node_labels_[model.som_.labels_]


_CURVE = mapping(whole(2), LOSS)
_CLUSTERING = {
    **SAMPLES,
    "som_": Field(_read_map),
    "leaf_nodes_": indices("leaves", below="nodes"),
    "_leaf_of_node": indices("nodes", below="leaves"),
    "linkage_matrix_": array("?", 4, kinds="f"),
    "n_clusters_": named("clusters", whole(1)),
    "node_labels_": indices("nodes", below="clusters"),
    "davies_bouldin_": _CURVE,
    "modularity_": _CURVE,
    "_split_costs": listed(LOSS),
}

# ---- Recommendation ----


def _finish_recommender(model: TagRecommender) -> None:
    (n_rows, n_tags), method = model._rows.shape, model._method
    require(model.sample_shape_ == (n_tags,), "is not for a table")
    require((model._rows.data == 1).all() and np.diff(model._rows.indptr).all(), "has odd rows")
    require(model._n_neighbors <= n_rows, "has too few rows for its neighbours")
    require(model.tag_names_ is None or len(model.tag_names_) == n_tags, "a tag has no name")
    has_network = method in ("blend", "autoencoder")
    require((model.autoencoder_ is not None) == has_network, "its network is not its method's")
    for part in model.features_, model.clustering_, model.profiles_:
        require((part is not None) == (method == "clusters"), "its parts are not its method's")
    if model.clustering_ is not None:
        require(len(model.profiles_) == model.clustering_.n_clusters_, "a cluster has no profile")
    with_derived(model)


_RECOMMENDER = {
    **SAMPLES,
    "_method": one_of("blend", "neighbors", "autoencoder", "clusters"),
    "_rows": table("rows", "elements"),
    "_weights": floats("rows", above=0),
    "_n_neighbors": whole(1),
    "popularity_": floats("elements"),
    "tag_names_": optional(listed(scalar(str))),
    "autoencoder_": optional(fitted(TensorAutoencoder, reads="sample")),
    "features_": optional(fitted(HybridFeatures, reads="sample")),
    "clustering_": optional(fitted(TwoLevelClustering)),
    "profiles_": optional(floats("clusters", "elements", dtype="float32")),
}

# ---- Tensorizers ----


def _finish_xml(model: XMLTensorizer) -> None:
    side, other, length = model.sample_shape_
    n_words, n_content = model.word_vectors_.shape
    require(side == other and length == 2 + n_content, "the tensors are of another shape")
    require(max(model.tags_.values(), default=0) < side, "a tag's row is out of range")
    require(sorted(model.vocabulary_.values()) == list(range(n_words)), "a word has no vector")


def _with_modes(*counts: int) -> Any:
    return lambda model: require(len(model.sample_shape_) in counts, "has the wrong modes")


_TENSORS = {**SAMPLES, "dtype_": one_of("uint8", "float32")}
_XML = {
    **_TENSORS,
    "tags_": mapping(scalar(str), whole()),
    "vocabulary_": mapping(scalar(str), whole()),
    "word_vectors_": floats("?", "?", dtype="float32"),
}

LAYOUTS = {
    "TensorAutoencoder": Layout(TensorAutoencoder, _AUTOENCODER, _finish_autoencoder),
    "PatchAutoencoder": Layout(PatchAutoencoder, _PATCHES, _finish_patches),
    "TensorClassifier": Layout(TensorClassifier, _CLASSIFIER, _finish_classifier),
    "LanczosSVD": Layout(LanczosSVD, _SVD, LanczosSVD._settle),
    "DiffusionMap": Layout(DiffusionMap, _DIFFUSION, _finish_diffusion),
    "SelfOrganizingMap": Layout(SelfOrganizingMap, _SOM, _finish_som),
    "HybridFeatures": Layout(HybridFeatures, _HYBRID, _finish_hybrid),
    "TwoLevelClustering": Layout(TwoLevelClustering, _CLUSTERING, _finish_clustering),
    "TagRecommender": Layout(TagRecommender, _RECOMMENDER, _finish_recommender),
    "ImageTensorizer": Layout(ImageTensorizer, _TENSORS, _with_modes(2, 3)),
    "AudioTensorizer": Layout(
        AudioTensorizer, {**_TENSORS, "max_frequency_": number(1)}, _with_modes(2, 3)
    ),
    "VideoTensorizer": Layout(VideoTensorizer, _TENSORS, _with_modes(3, 4)),
    "XMLTensorizer": Layout(XMLTensorizer, _XML, _finish_xml),
    "FusedTensorizer": Layout(
        FusedTensorizer, {**_TENSORS, "tensorizers_": listed(fitted(Tensorizer))}
    ),
}
