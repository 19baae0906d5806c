"""Both main jobs, for a fresh installation with no extras. Run it from outside the checkout."""

from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from sklearn.datasets import load_digits
from sklearn.metrics import normalized_mutual_info_score
from sklearn.pipeline import make_pipeline

import tensorae as ta

assert not (Path(ta.__file__).parent.parent / "setup.py").exists(), "this is the checkout"
assert files(ta).joinpath("py.typed").is_file()
ta.show_config()
digits = load_digits()
X, y = digits.images[:500], digits.target[:500]

encoder = ta.TensorAutoencoder([(6, 6)], n_epochs=20, random_state=0)
classifier = ta.TensorClassifier(encoder, n_epochs=60).fit(X[::2], y[::2])
assert classifier.score(X[1::2], y[1::2]) > 0.85

pipeline = make_pipeline(ta.HybridFeatures(random_state=0), ta.TwoLevelClustering(10)).fit(X)
with TemporaryDirectory() as folder:
    ta.save(pipeline, path := Path(folder, "model.tae"))
    assert normalized_mutual_info_score(y, ta.load(path).predict(X)) > 0.75
print("Both jobs ran.")
