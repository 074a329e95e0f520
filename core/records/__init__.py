"""The schemas of stored documents."""
