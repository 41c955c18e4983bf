"""The optimizers' update rules, and the operations that prepare gradients for them."""
