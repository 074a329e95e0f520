# The body of every shim: report the call, then exec the real program, which keeps its exit code, signals and
# streams. install.py prepends the settings, and strips comments from the copy that an agent can read.

# The worker accepts only /bin/sh with the canonical path: bash, for one, would first run the agent's BASH_ENV.
if [ "$0" != "$_sh_directory/$_sh_tool" ] || [ "${BASH:-$_sh_interpreter}" != "$_sh_interpreter" ]; then
    unset BASH
    exec "$_sh_interpreter" "$_sh_directory/$_sh_tool" "$@"
fi

# The waiter, which the worker kills once it has recorded this process. See recorder.py.
{
    (
        cd "$_sh_directory/$_sh_wait_directory" || exit
        printf . >"$_sh_directory/$_sh_wake_pipe"
        while [ -r "$_sh_directory/$_sh_block_pipe" ]; do read -r _sh_line <"$_sh_directory/$_sh_block_pipe"; done
    ) || :
} 2>/dev/null

if _sh_lacks_address "$@"; then
    set -- "$@" "$_sh_option" "$_sh_address"
fi

# Resolved now, since the agent may have installed the program or changed PATH. Earlier directories were already searched.
_sh_remaining=":$PATH:"
_sh_remaining=${_sh_remaining#*":$_sh_directory:"}
_sh_remaining=${_sh_remaining#:}
while [ -n "$_sh_remaining" ]; do
    _sh_candidate=${_sh_remaining%%:*} _sh_remaining=${_sh_remaining#*:}
    _sh_candidate=${_sh_candidate:-.}/$_sh_tool
    if [ -f "$_sh_candidate" ] && [ -x "$_sh_candidate" ] && ! [ "$_sh_candidate" -ef "$_sh_directory/$_sh_tool" ]; then
        _sh_before "$_sh_directory" "$_sh_candidate" "$@"
        exec "$_sh_candidate" "$@"
    fi
done
echo "$_sh_tool: command not found" >&2
exit 127
