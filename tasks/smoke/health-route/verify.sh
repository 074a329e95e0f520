python3 check.py | grep -x '3 checks passed'
