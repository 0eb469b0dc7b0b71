import pytest

from colibri.query.shell import Word, parse_call, parse_script


def list_words(script):
    return [[word.text for word in command.words] for command in parse_script(script)]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("""A=1 rm "x y" a\\ b 'c'd 3""", [["rm", "x y", "a b", "cd", "3"]]),
        ('echo "a\nb \\" $HOME/c" 2>&1 >f g', [["echo", 'a\nb " ~/c', "g"]]),
        ("D=/srv; rm -r $D/a ${D}", [["rm", "-r", "/srv/a", "/srv"]]),
        ("sudo -u me env A=1 timeout 5 rm x", [["rm", "x"]]),
        ("command -v rm", [["command", "-v", "rm"]]),
        ("echo 'rm -rf x' # rm y", [["echo", "rm -rf x"]]),
        ("cat <<'E' && ls\nrm -rf x\n$(rm y)\nE", [["cat"], ["ls"]]),
        ("cat <<E\n$(rm y)\nE", [["cat"], ["rm", "y"]]),
        ("bash -lc 'rm x'", [["bash", "-lc", "rm x"], ["rm", "x"]]),
        ("sh <<E\nrm x\nE", [["sh"], ["rm", "x"]]),
        ("X=$(a `b`)", [["a", "$(...)"], ["b"]]),
        ("if a; then b; fi; for x in 1; do c; done", [["a"], ["b"], ["c"]]),
        ("find -exec rm {} +", [["find", "-exec", "rm", "{}", "+"], ["rm", "{}"]]),
        ('rm "é $HOME" à +u0000e9', [["rm", "é ~", "à", "+u0000e9"]]),
        ("echo {1..\U000e0041}", [["echo", "{1..\U000e0041}"]]),
        ('rm x "unclosed', [["rm", "x"]]),
    ],
)
def test_words(script, expected):
    assert list_words(script) == expected


def test_an_unknown_expansion_is_not_literal():
    (command,) = parse_script("D=a; for D in b c; do rm $D/x '$D'; done")
    assert command.words[1:] == [Word("$D/x", False), Word("$D", True)]
    assert command.resolve_path(command.words[1]) is None


def test_a_redirection_belongs_to_the_last_command_of_a_list_and_all_of_a_group():
    commands = parse_script("a && b | c > f 2>&1; { d; e; } >> g; cat <<E >h\nx\nE\n> i")
    targets = [[r.target.text for r in command.redirections] for command in commands]
    assert targets == [[], [], ["f"], ["g"], ["g"], ["h"], ["i"]]


def test_cd_affects_later_commands_of_the_same_shell():
    script = "cd a && x; (cd ../b; x); x; cd c | x; x; cd $D; x; cd; x"
    directories = [c.cwd for c in parse_script(script, "/p") if c.program == "x"]
    assert directories == ["/p/a", "/p/b", "/p/a", "/p/a", "/p/a", None, "~"]


def test_pipes_and_substitutions_link_commands():
    curl, tee, shell, source, wget = parse_script("curl u | tee f | sudo sh; . <(wget u)")
    assert (curl.piped_from, tee.piped_from, shell.piped_from) == ([], [curl], [tee])
    assert shell.wrappers == ["sudo"]
    assert source.substitutions == [wget]
    cat, shell = parse_script("cat <<E | sh\nx\nE")
    assert shell.piped_from == [cat]


def test_calls_of_each_host():
    argv = {"command": ["bash", "-lc", "rm x"], "workdir": "src"}
    assert parse_call("shell", argv, "/p")[-1].cwd == "/p/src"
    assert parse_call("exec_command", {"cmd": "ls"})[0].program == "ls"
    assert parse_call("Read", {"command": "ls"}) == []


def test_long_lists_and_deep_nesting_do_not_recurse():
    assert len(parse_script(" && ".join(["a"] * 3000))) == 3000
    assert len(parse_script("a $(" * 1500 + "b" + ")" * 1500)) == 1501
