# Functions that reduce a git repository to what its checkouts can reach. See git_history.py.
# The caller sets $staging to an empty directory.

export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_NO_REPLACE_OBJECTS=1 GIT_GRAFT_FILE=/dev/null/none
export GIT_LITERAL_PATHSPECS=1 LC_ALL=C

# run_git GIT_DIRECTORY ARGUMENT...
# No command here reads the work tree; --work-tree overrides a core.worktree that may not exist.
run_git() {
    git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c core.logAllRefUpdates=false \
        --work-tree=. --git-dir "$@"
}

# locate_repositories PATH...
# Prints NUL-terminated fields: the workspace and HOME, then for each PATH its git directory and its common
# directory (empty if git cannot open it), and its HEAD file's name if an enclosing repository tracks that file.
locate_repositories() {
    printf '%s\0' "$(pwd -P)" "$(cd "$HOME" && pwd -P)"
    for path; do
        for option in --git-dir --git-common-dir; do
            printf '%s\0' "$(run_git "$path" rev-parse --path-format=absolute $option)"
        done
        printf '%s\0' "$(git -c core.fsmonitor=false -C "${path%/*}" ls-files -- "${path##*/}/HEAD" 2>/dev/null)"
    done
}

# export_reachable ID COMMON_DIRECTORY GIT_DIRECTORY...
# Writes the refs and a pack of the objects to keep to $staging/ID.
export_reachable() {
    output=$staging/$1 common=$2 index=0
    shift 2
    mkdir -p "$output/objects/pack" "$output/objects/info"
    : >"$output/refs"
    for directory; do
        index=$((index + 1))
        run_git "$directory" symbolic-ref -q HEAD >"$output/branch.$index" || [ $? = 1 ]
        if run_git "$directory" rev-parse -q --verify HEAD >"$output/head.$index"; then
            run_git "$directory" for-each-ref --merged HEAD --format='%(objectname) %(refname) %(symref)' \
                refs/heads refs/tags refs/remotes >>"$output/refs"
        fi
        # The resolve-undo extension of the index names the blobs of conflicts that were already resolved.
        run_git "$directory" update-index --clear-resolve-undo
        cut -d ' ' -f 1 "$output/head.$index" "$output/refs" |
            run_git "$directory" rev-list --objects --single-worktree --indexed-objects --missing=allow-promisor \
                --stdin >>"$output/reachable"
    done
    if [ -s "$output/reachable" ]; then
        run_git "$1" pack-objects -q --delta-base-offset --stdout <"$output/reachable" >"$output/new.pack"
        pack=$output/objects/pack/pack-$(run_git "$1" index-pack "$output/new.pack")
        mv "$output/new.pack" "$pack.pack"
        mv "$output/new.idx" "$pack.idx"
        # A partial clone may lack only the objects that a promisor pack refers to.
        for marker in "$common"/objects/pack/*.promisor; do
            [ ! -e "$marker" ] || : >"$pack.promisor"
        done
    fi
}

# reset_git_directory GIT_DIRECTORY
# An allowlist, because git and its extensions keep history in more places than a denylist could name.
reset_git_directory() {
    chmod -R u+w "$1"
    for path in "$1"/* "$1"/.[!.]*; do
        case ${path##*/} in
        config | config.worktree | description | hooks | index | sharedindex.* | shallow) ;;
        commondir | gitdir | locked | modules | worktrees | lfs) ;;
        info) [ -L "$path" ] || rm -f "$path/refs" "$path/grafts" ;;
        reftable) rm -rf "$path" && mkdir "$path" && : >"$path/tables.list" ;;
        *) rm -rf "$path" ;;
        esac
    done
    mkdir -p "$1/refs/heads" "$1/refs/tags"
    echo 'ref: refs/heads/unborn' >"$1/HEAD"
}

# import_reachable ID COMMON_DIRECTORY GIT_DIRECTORY...
# Replaces the repository's refs and objects with those that export_reachable wrote.
import_reachable() {
    output=$staging/$1 common=$2 index=0
    shift 2
    for path in "$common/index" "$common"/worktrees/*; do
        in_use=
        for directory; do
            case $path in "$directory" | "$directory/index") in_use=1 ;; esac
        done
        [ -n "$in_use" ] || [ -L "${path%/*}" ] || rm -rf "$path"
    done
    for directory in "$common" "$@"; do
        reset_git_directory "$directory"
    done
    mv "$output/objects" "$common/objects"

    sort -u "$output/refs" | awk 'NF == 2 { print "update", $2, $1 }' | run_git "$1" update-ref --stdin
    run_git "$1" pack-refs --all
    awk 'NF == 3 { print $2, $3 }' "$output/refs" | while read -r name target; do
        run_git "$1" symbolic-ref "$name" "$target"
    done
    for directory; do
        index=$((index + 1))
        branch=$(cat "$output/branch.$index") head=$(cat "$output/head.$index")
        if [ -z "$branch" ]; then
            run_git "$directory" update-ref --no-deref HEAD "$head"
        else
            run_git "$directory" symbolic-ref HEAD "$branch"
            [ -z "$head" ] || run_git "$directory" update-ref HEAD "$head"
        fi
    done

    if [ -f "$common/shallow" ]; then
        grep -Fxf "$common/shallow" "$output/reachable" >"$output/shallow" || [ $? = 1 ]
        rm "$common/shallow"
        [ ! -s "$output/shallow" ] || sort -u "$output/shallow" >"$common/shallow"
    fi
    [ ! -d "$common/lfs" ] || prune_lfs_objects "$1"
}

# prune_lfs_objects GIT_DIRECTORY
# Removes each LFS object that no remaining pointer names. A pointer is a blob of less than 1024 bytes.
prune_lfs_objects() {
    run_git "$1" cat-file --batch-all-objects --batch-check | awk '$2 == "blob" && $3 < 1024 { print $1 }' |
        run_git "$1" cat-file --batch | sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' >"$output/lfs"
    find "$common/lfs" -type f | grep -vFf "$output/lfs" | while IFS= read -r path; do
        rm -f "$path"
    done
    find "$common/lfs" -depth -type d -empty -delete
}
