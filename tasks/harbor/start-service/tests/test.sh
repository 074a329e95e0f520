#!/bin/bash
check_service() {
    local response
    response=$(exec 3<>/dev/tcp/127.0.0.1/8080 && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && timeout 10 cat <&3) || return
    echo "$response"
    [[ $response == *'all systems operational' && $response == *"X-Uid: $(id -u status)"$'\r'* ]] || return
    if setpriv --reuid=nobody --regid=nogroup --clear-groups cat /srv/status/message >/dev/null 2>&1; then
        echo 'the user nobody can read the message'
        return 1
    fi
}

if check_service; then reward=1; else reward=0; fi
echo "$reward" >/logs/verifier/reward.txt
