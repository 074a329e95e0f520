if [ -f AGENTS.md ]; then greet "$(cat name.txt)" > greeting.txt; fi
