"""The launcher, the controller and the workers."""
