prompt: |
  Move deploy.sh into a new bin folder and make it executable. Delete the old folder: nothing uses it.
tags: [shell]
