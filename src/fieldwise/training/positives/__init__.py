"""Learn to rank from a log of positives, such as purchases, plays or reads.

The probability that context c chooses item i is proportional to

    popularity(i) * exp(b(i) + dot(q(c), e(i)))

`popularity` follows the recent counts of the items. q, e and b sum the weights of a side's
features, and `solver` fits them. The logarithm is the score of an FFM with two pooled fields.

May import `training.driver` and what that may import.
"""
