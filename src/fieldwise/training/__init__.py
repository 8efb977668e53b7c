"""The entry points of training and evaluation, and the driver that they share.

May import `model` and what that may import. Inside, imports point down this list: `comparison`; the
entry points; `retrieval`; `popularity`; `search`; `saved_metrics`; `driver` and `evaluation`;
`analysis`; `differences`; `crosses`; `preparation`; `hybrid`; `sgd` and `bayes`; `settings`;
`base`; `slates`; `metrics`; `group_metrics`.
"""
