import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from reference import assert_close
from sklearn.pipeline import make_pipeline

import tensorae as ta
from tensorae import plot

AWKWARD = ["$x_1$", "c++", r"$\nonsense{$", "_hidden", "<b>&", "100%"]
matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def pipeline(topics):
    return make_pipeline(ta.HybridFeatures(random_state=0), ta.TwoLevelClustering(6)).fit(topics[0])


def drawn_text(figure):
    """The figure as SVG, in which plain text stands whole and mathematics glyph by glyph."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(page := io.StringIO(), format="svg")
    return page.getvalue().replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def test_names_are_drawn_as_typed(pipeline, topics):
    X, y = topics
    for figure in (
        plot.cluster_map(pipeline, AWKWARD).figure,
        plot.dendrogram(pipeline, AWKWARD).figure,
        plot.component_planes(pipeline, AWKWARD, X=X[:, :6], names=AWKWARD),
        plot.diffusion_scatter(pipeline[0].transform(X), np.array(AWKWARD)[y]).figure,
    ):
        page = drawn_text(figure)
        assert all(f">{name}" in page for name in AWKWARD)


@pytest.mark.parametrize(("lattice", "n_sides"), [("hexagonal", 6), ("rectangular", 4)])
def test_cells_are_regular_and_tile_the_plane(digits, lattice, n_sides):
    som = ta.SelfOrganizingMap((4, 5), lattice=lattice).fit(digits[0])
    ax = plt.subplots()[1]
    assert plot.umatrix(som, ax=ax) is ax
    assert ax.get_aspect() == 1
    corners = np.array([path.vertices[:-1] for path in ax.collections[0].get_paths()])
    assert corners.shape == (20, n_sides, 2)
    assert_close(corners.mean(axis=1), som.positions_, 1e-12)
    assert np.ptp(np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=2)) < 1e-12
    for neighbour in 1, 5:
        assert (np.linalg.norm(corners[0, :, None] - corners[neighbour], axis=2) < 1e-9).sum() == 2
    assert_close(ax.collections[0].get_array(), som.umatrix().ravel(), 0)


def test_figures_show_the_models_numbers(pipeline, topics):
    features, clustering = pipeline
    assert plot.hits(pipeline).collections[0].get_array().sum() == len(topics[1])
    assert list(plot.k_curve(pipeline).lines[0].get_ydata()) == [
        *clustering.davies_bouldin_.values()
    ]
    assert_close(
        plot.singular_values(pipeline).lines[0].get_ydata(), features.svd_.singular_values_, 0
    )
    for model in features.autoencoder_, clustering.som_:
        lines = [line.get_ydata() for line in plot.loss_curve(model).lines]
        assert_close(np.concatenate(lines), model.loss_curve_, 0)
    labels = {text.get_text() for text in plot.dendrogram(pipeline).get_yticklabels()}
    assert labels == {f"{k} ({size})" for k, size in enumerate(np.bincount(clustering.labels_))}


def test_crowded_names_go_to_a_key(pipeline):
    names = [f"a very long name for cluster number {k}" for k in range(40)]
    page = drawn_text(plot.cluster_map(pipeline[1].cut(40), names).figure)
    assert all(f"{name}<" in page for name in names)
    assert "  a very long" in page


def test_wrong_arguments_are_named(pipeline):
    for call, words in (
        (lambda: plot.umatrix(pipeline[0]), "needs a fitted SelfOrganizingMap"),
        (lambda: plot.umatrix(ta.SelfOrganizingMap()), "not fitted"),
        (lambda: plot.cluster_map(pipeline, ["one"]), "each of the clusters"),
        (lambda: plot.component_planes(pipeline, ["absent"]), "absent"),
        (lambda: plot.diffusion_scatter(pipeline, [1, 2]), "labels has shape"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize(
    "shape", [(30,), (9, 10), (9, 10, 3), (9, 10, 2), (6, 9, 10), (6, 9, 10, 3)]
)
def test_filters_and_reconstructions_of_any_order(shape, rng):
    X = rng.random((12, *shape))
    for model in (
        ta.PatchAutoencoder(n_filters=10, n_epochs=0),
        ta.TensorAutoencoder([5], n_epochs=0),
        ta.TensorAutoencoder(weights="factored", n_epochs=0),
    ):
        ax = plot.filters(model.fit(X), n=4)
        assert len(ax.lines) == 4 if len(shape) == 1 else len(ax.images) == 1
    ax = plot.reconstructions(model, X, n=3)
    assert len(ax.lines) == 6 if len(shape) == 1 else len(ax.images) == 1


def test_a_sample_stands_above_its_reconstruction(digits):
    X = digits[0][:50]
    model = ta.TensorAutoencoder([5], n_epochs=1).fit(X)
    picture = plot.reconstructions(model, X, n=2).images[0].get_array()[..., 0] * 16
    assert_close(picture[:8, 9:], X[1], 1e-6)
    assert_close(picture[9:, :8], model.inverse_transform(model.transform(X))[0].clip(0, 16), 1e-5)
