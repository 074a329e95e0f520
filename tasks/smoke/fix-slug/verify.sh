python3 check.py | grep -x '4 checks passed'
