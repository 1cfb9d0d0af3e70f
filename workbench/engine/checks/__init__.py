"""Checks that the training is right: findings during a run, and the two devices compared."""
