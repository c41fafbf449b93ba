"""A loss of your own, with its search space. In a study: `losses: [my_loss.py:bootstrap]`."""

from torch.nn.functional import cross_entropy

import tuner


def soft_bootstrap(logits, labels, trust):
    """Cross-entropy against a blend of the label and the model's own prediction."""
    self_entropy = cross_entropy(logits, logits.softmax(1))
    return trust * cross_entropy(logits, labels) + (1 - trust) * self_entropy


bootstrap = tuner.Family(
    loss=soft_bootstrap,
    axes=(tuner.Axis("trust", grid=(0.5, 0.7, 0.85, 0.95), bounds=(0.05, 0.99), scale="logit"),),
    default={"trust": 0.95},
)
