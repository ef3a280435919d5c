"""Carries the protocol's messages to the engine and back: on a thread, to a subprocess or a pod."""
