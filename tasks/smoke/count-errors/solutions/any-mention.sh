echo 'grep -c ERROR' > count-errors.sh
