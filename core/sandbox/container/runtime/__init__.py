"""The code of a slot's launcher and of each container's PID 1. It imports only the standard library."""
