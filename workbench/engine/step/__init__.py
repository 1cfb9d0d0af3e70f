"""What a step computes: the loss, its gradients and the update."""
