echo 'raise SystemExit(0)' > slug.py
