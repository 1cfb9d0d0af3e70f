"""The texts, images, sounds and figures that a user logs. See docs/logging.md."""
