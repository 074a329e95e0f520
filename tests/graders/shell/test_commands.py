import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet.graders.shell import UNKNOWN, extract_commands, get_files_read
from tests.support.cli import write_files

# Each script is also executed by bash, where `probe` logs its working directory and arguments.
SCRIPTS = r"""
probe a 'b c' "d $PWD" e\ f '' g#h # probe no
pro\
be a \
  b
---
probe >/dev/null a 2>&1 b </dev/null c
---
A=1 B="x y" nohup env -u A C=2 timeout -k 1 --signal INT 99s nice -n 5 stdbuf -oL setsid -w probe a &>/dev/null
---
env -C sub probe a; env -S 'probe b' c; env -- probe d; command probe e; command -v probe f; time -p probe g
---
cd sub; probe a; cd ..; (cd sub; probe b); probe c; cd sub & wait; cd sub | cat; { cd sub; }; probe d; cd -; probe e
---
pushd sub; probe a; popd; probe b; cd sub && probe c & wait; probe d
---
cat <<EOF >/dev/null; probe a
probe no
EOFX
 EOF
  $(probe b) `probe c` \$(probe no) it's
EOF
probe d
---
cat <<'A' <<-"B" | cat && probe a
$(probe no)
A
`probe no`
B
probe b
---
bash <<'E'
cd sub
probe a
E
sh <<< 'probe b'; echo 'probe c' | sh; printf '%s\n' 'probe d' 'probe e' | bash -s
cat <<E | bash
probe f
E
---
echo "$(cat <<'E'
probe no ) it's
E
)"; probe a
---
echo | cat | cat
probe a && probe b >/dev/null
\probe c; "probe" d; p'ro'be e; $'pro\x62e' f
---
bash -euo pipefail -c 'probe "$0" "$@"' a b 'c d'; sh -c "sh -c 'probe e'"; bash -n -c 'probe no'; sh -c 'echo' probe
---
echo `probe a` `probe b` "$(echo "$(probe c)")" '$(probe no)' "\$(probe no)" ${X:-$(probe d)} $((1 + (2 << 3)))
---
P=probe; $P a; "${P}" b; L="probe c  d"; $L; W=(probe 'e f'); "${W[@]}"; export Q=$P; eval "$Q g"; ${NONE:-probe} h
---
$(which probe) a; "$(command -v probe)" b; probe $(pwd)/x "$(realpath sub)" {c,d}.md
---
never() { probe no; }; twice() { probe "$1"; return; probe no; }; twice a; twice b; function f { probe c; }; f
---
for x in a b; do probe $x; done; for i in {1..3}
do probe $i && break; done; while true; do probe c; break; done; until true; do probe no; done
---
if false; then probe no; elif true; then probe a; else probe no; fi; true || probe no; false && probe no || probe b
---
case x in (y) probe no;; w|x) probe a;; *) probe no; esac; [[ -n $(probe b) || a < b ]]; (( 1 << 2 )); ((probe c) )
---
cat <(probe a) >/dev/null; ! probe b; time { probe c; }; coproc probe d; wait
---
echo a b | xargs probe; echo c | xargs -I{} probe {} d; flock lock probe e; flock lock -c 'probe f'
---
(exit; probe no); (exec probe a; probe no); probe b || exit 1; probe c; exit; probe no
---
probe a
probe no; echo "never closed
---
trap 'probe a' EXIT; trap 'probe no' USR1; cd "$(dirname sub/file)"; trap 'probe b' USR2; cd ..
---
set -euo pipefail; set -- probe a 'b c'; "$@"; f() { shift; "$@"; shift 2; probe "$@"; }; f x probe d e; probe "$1"
---
C=probe; C+=' a'; $C; W=(b); W+=('c d' e); probe "${W[@]}"; for n in $(seq 2 3); do probe $n; done
---
source /dev/stdin <<< 'cd sub; probe a'; probe b; bash /dev/stdin <<< 'probe c'
---
P=/a/b.tar.gz; probe ${P#*/} ${P##*/} "${P%.*}" ${P%%.*} ${P%x} $(basename $P .gz) $(seq 3 | tail -n 1)
---
$(which probe || echo no) a; probe $(false || echo b) $(if [ -d sub ]; then echo c; else echo no; fi)
---
echo probe no; : probe no; alias x='probe no'; echo if then done; probe fi }
""".split("\n---\n")


@pytest.fixture(scope="module")
def compare_with_bash(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bash").resolve()
    write_files(
        directory, {"bin/probe": f"""#!/bin/sh\nprintf '%s\\0' "$PWD" "$@" --- >>{directory}/log\n""", "sub/file": ""}
    )

    def compare(script):
        (directory / "log").write_text("")
        env = {"PATH": f"{directory}/bin:/usr/bin:/bin"}
        subprocess.run(["bash", "-c", script], cwd=directory, env=env, capture_output=True, stdin=subprocess.DEVNULL)
        executed = [call.split("\0")[:-1] for call in (directory / "log").read_text().split("---\0")[:-1]]
        predicted = [
            [command.cwd, *command.words[1:]]
            for command in extract_commands(script, str(directory))
            if command.program == "probe"
        ]
        assert sorted(predicted) == sorted(executed)
        return executed

    return compare


@pytest.mark.parametrize("script", [*SCRIPTS, "cat <<-E\n\tprobe no\n\tE\nprobe a"], ids=range(len(SCRIPTS) + 1))
def test_predicted_commands_match_bash(compare_with_bash, script):
    assert compare_with_bash(script)


def _nest_script(inner):
    forms = [
        "( {}\n)",
        "{{ {}\n}}",
        ": $( {}\n)",
        ': "$( {}\n)"',
        "if true; then {}\nfi",
        "for i in 1 2; do {}\ndone",
        "( cd /usr; {}\n) | cat",
        "{{ {}\n}} & wait",
    ]
    quoting = ["bash -c {}", "eval {}", "echo {}", "timeout 60 bash -ec {}", "cat <<< {}"]
    return st.one_of(
        st.builds(str.format, st.sampled_from(forms), inner),
        st.builds(lambda form, script: form.format(shlex.quote(script)), st.sampled_from(quoting), inner),
        st.builds("{}{}{}".format, inner, st.sampled_from(["; ", "\n", " && ", " # probe no\n"]), inner),
    )


_ARGUMENTS = st.lists(st.text(" \n'\"\\$`#;&|(){}<>ab", max_size=4), max_size=2)


@settings(max_examples=150)
@given(st.recursive(_ARGUMENTS.map(lambda words: shlex.join(["probe", *words])), _nest_script, max_leaves=6))
def test_predicted_commands_match_bash_on_generated_scripts(compare_with_bash, script):
    compare_with_bash(script)


_PIECES = "$( ) (( )) ${ } ' \" ` \\ << E < ; & | x= ( { for in do done if then fi case esac cd sh -c env $x ~ [[ ]]"


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*_PIECES.split(), " ", " ", "\n", "PATH=()", "find -exec", "xargs", "tmux"])))
def test_arbitrary_input_does_not_raise(pieces):
    for script in ("".join(pieces), " ".join(pieces)):
        assert all(command.words for command in extract_commands(script))


@pytest.mark.parametrize(
    "script",
    [
        "f() { f | f & }; f",
        "x=ab; " + "x=$x$x; " * 200,
        "x='eval $x; eval $x'; eval $x",
        "for a in {1..99}; do " * 9 + "b" + "; done" * 9,
        "".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}; " for n in range(40)) + "f0",
        "x='a b '; " + "x=$x$x; " * 13 + "echo " + "$x" * 20_000,
    ],
    ids=range(6),
)
@pytest.mark.long
def test_work_budget_bounds_exponential_scripts_without_dropping_later_commands(script):
    assert extract_commands(f"{script}\nlast")[-1].words == ["last"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("head -n 5 a b; tail -20 /c", ["/w/a", "/w/b", "/c"]),
        ("grep -n -A 3 docs/ a --include '*.md'", ["/w/a"]),
        ("grep -e x a; cd d && rg x", ["/w/a", "/w/d"]),
        ("sed -n 1,5p a; sed -i s/x/y/ b; awk -F: '{print}' c", ["/w/a", "/w/c"]),
        ("find d -type f -exec cat {} +; find e -maxdepth 1 -name '*.md' | xargs cat", ["/w/d/**/*", "/w/e/*.md"]),
        ("find d -newer x -exec cat {} +", [f"/w/d/**/{UNKNOWN}"]),
        ("cat > a; ls b; echo c; tr x y < d; echo $(<e)", ["/w/d", "/w/e"]),
    ],
)
def test_files_read_by_commands_are_resolved(script, expected):
    assert [path for command in extract_commands(script, "/w") for path in get_files_read(command)] == expected
