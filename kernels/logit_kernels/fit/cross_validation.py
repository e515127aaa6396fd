from ..estimators import LogisticRegressionCV as LogisticRegressionCV
