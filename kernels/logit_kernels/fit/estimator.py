from ..estimators import LogisticRegression as LogisticRegression
