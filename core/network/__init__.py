"""Sandbox egress: a proxy in the worker, which authorizes and logs every connection."""
