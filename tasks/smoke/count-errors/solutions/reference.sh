cat > count-errors.sh <<'END'
awk '$2 == "ERROR" { n++ } END { print n + 0 }'
END
