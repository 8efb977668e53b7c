"""scikit-learn estimators that take raw frames.

May import `devices`, `progress`, the adapters (`torch`, `distributed`, `interop`, `datasets`),
`training` and what that may import.
"""

# Pickles refer to these two classes by this module's name, which they set as their `__module__`.
from fieldwise.estimators.classifier import FFMClassifier as FFMClassifier
from fieldwise.estimators.regressor import FFMRegressor as FFMRegressor
