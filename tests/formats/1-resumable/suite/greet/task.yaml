prompt: Write a greeting to greeting.txt.
setup: echo world > name.txt
include: [{from: ../../tools, on_path: true}]
