#!/bin/bash
awk '$3 ~ /^5/ { count[$1]++ } END { for (address in count) print address, count[address] }' access.log |
    LC_ALL=C sort -k2,2nr -k1,1 >failing-clients.txt
