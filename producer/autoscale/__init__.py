"""The autoscaler: demand.py computes the target size, scaler.py applies it, and a driver manages workers."""
