"""Sandbox backends, which run all suite and agent code: bubblewrap, or plain processes as a fallback."""
