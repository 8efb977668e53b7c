"""The operators of a condition, in `where` for partitions and in `filter` for items."""

import operator

EQUALS = "="
NOT_EQUALS = "!="
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS = EQUALS, NOT_EQUALS, *COMPARISONS
