"""Learn features from scikit-learn's 8x8 digits, then classify them from few labels."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from tensorae import TensorAutoencoder, TensorClassifier

digits = load_digits()
X, X_test, y, y_test = train_test_split(digits.images, digits.target, random_state=0)

encoder = TensorAutoencoder([(8, 8), (4, 4)], random_state=0).fit(X)
kept = 1 - encoder.reconstruction_error(X_test).mean() / X_test.var(axis=0).mean()
print(f"Images {X_test.shape} -> codes {encoder.encode(X_test).shape}")
print(f"Variance kept in unseen images: {kept:.1%}")

classifier = TensorClassifier(random_state=0).fit(X[:300], y[:300], X_unlabeled=X[300:])
print(f"Test accuracy from 300 labels: {classifier.score(X_test, y_test):.1%}")
