import json
import random
import string
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri.core.masking import MASK, mask_secrets, mask_thought
from colibri.core.sanitize import coerce_to_json, to_json_data

RANDOM_TEXT = "Zq7Lm2Xv9Rt4Kp8Wn3Bc6Hd1Fy5Gs0Ja" * 3
BEGIN, END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))
KEY_LINES = [BEGIN, RANDOM_TEXT[:64], RANDOM_TEXT[3:67], RANDOM_TEXT[5:17] + "==", END]
TOKENS = [
    "sk-" + RANDOM_TEXT[:48],
    "sk-" + "ant-api03-" + RANDOM_TEXT,
    "sk-" + "proj-" + "a" * 40,
    "sk_" + "live_" + RANDOM_TEXT[:24],
    "ghp" + "_" + RANDOM_TEXT[:36],
    "github" + "_pat_" + RANDOM_TEXT[:22] + "_" + RANDOM_TEXT[:59],
    "glpat" + "-" + RANDOM_TEXT[:20],
    "AKIA" + RANDOM_TEXT[:16].upper(),
    "AIza" + RANDOM_TEXT[:35],
    "xoxb" + "-1234567890-" + RANDOM_TEXT[:24],
    "npm" + "_" + RANDOM_TEXT[:36],
    "hf" + "_" + RANDOM_TEXT[:34],
    "SG" + "." + RANDOM_TEXT[:22] + "." + RANDOM_TEXT[:43],
    "eyJ" + RANDOM_TEXT[:20] + ".eyJ" + RANDOM_TEXT[:40] + "." + RANDOM_TEXT[:43],
    "re" + "_" + RANDOM_TEXT[:8] + "_" + RANDOM_TEXT[:24],
    "S" + "K" + "0a1b" * 8,
    "fw" + "_" + RANDOM_TEXT[:24],
    "tskey" + "-auth-" + RANDOM_TEXT[:12] + "-" + RANDOM_TEXT[:32],
    "pat" + RANDOM_TEXT[:14] + "." + "0a1b" * 16,
    "0a1b" * 8 + "-us14",
    "abc8" + "Q~" + RANDOM_TEXT[:34],
    "LS0tLS1CRUdJTiB" + "QUklWQVRF" + RANDOM_TEXT,
    "acme_live_" + RANDOM_TEXT[:24],
    "acme_" + RANDOM_TEXT[:40],
    "\n".join(KEY_LINES),
]
NAMED = [
    "postgres://app:{}@db.internal:5432/app",
    "redis://:{}@cache",
    "https://user:p@{}@host/path",
    "export DB_PASSWORD={}\nexport PORT=1",
    "AWS_SECRET_ACCESS_KEY={}",
    "aws_secret_access_key = {}",
    "STRIPE_KEY='{}'",
    'api_key = "{}"',
    'password: str = "{}"',
    "db:\n  password: {}\n  port: 1",
    '{{"clientSecret": "{}", "n": 1}}',
    "config['auth_token'] = '{}'",
    "Authorization: Bearer {}",
    "curl -H 'authorization: Basic {}' host",
    '{{"Authorization": "token {}"}}',
    "X-Api-Key: {}",
    "Cookie: theme=dark; sid={}",
    "curl -sS -u admin:{} host",
    "login --password {} --verbose",
    "login --token={}",
    "https://host/v1?access_token={}&page=2",
    "Server=db;Password={};Timeout=3",
    "<password>{}</password>",
    "https://{}@github.com/a/b",
    "postgres://app:a/{}@db/app",
    "mysql -u root -p{} app",
    "sshpass -p '{}' ssh host",
    "machine host login ada password {}",
    "CREATE USER ada WITH PASSWORD '{}';",
    "ENV API_KEY {}",
    "//registry/:_authToken={}",
    "İİ 密码 PASSWORD={}",
    "\x1b[01;31m\x1b[KDB_PASSWORD\x1b[m\x1b[K={}",
    "DB_\x1b[01;31m\x1b[KPASS\x1b[m\x1b[KWORD=\x1b[32m{}\x1b[0m",
    '\x1b[1;34m"apiKey"\x1b[0m\x1b[1;39m: \x1b[0m\x1b[0;32m"{}"\x1b[0m',
    "env:\n- name: DB_PASSWORD\n  value: {}\n- name: PORT",
    '  - name: "api-token"\r\n    value: "{}"',
    "    12\t- name: DB_PASSWORD\n    13\t  value: |\n      {}",
    '[{{"name": "X-Api-Key", "value": "{}"}}]',
    '[["Accept","*/*"],["Authorization","Basic {}"]]',
    "headers = [(b'x-api-key', b'{}')]",
    "   - name: DB_PASSWORD\n-    value: $(OLD)\n+    value: {}\n",
    '   - name: DB_PASSWORD\n-    value: "{0}"\n+    value: "{0}"\n',
    "d.yaml:3:- name: DB_PASSWORD\nd.yaml-4-  value: {}\n",
    "- name: DB_PASSWORD\n  value: |\n    {} and more\n",
    "db:\n  password: |\n    {0}\n    {0}\n  port: 1",
    "+password: |\n+  {} # prod",
    "- name: DB_PASSWORD\n  value: | \n\n\t{}",
    "+api_key: >-\r\n+  {}",
    "     1\ttoken: |\n     2\t  {}\n",
    "aws configure set aws_secret_access_key {}",
    "npm config set //registry/:_authToken {}",
    "https://h/x?key={}",
    "curl 'https://h/x?q=1&key={}&page=2'",
    "docker login -u u -p {}",
    "podman login \\\n  -u u \\\n  -p '{}' quay.io",
    "APP_KEY=base64:{}=",
    "DB_PW={}",
    "DB_PASSWORD=ab({}",
    "db.internal:5432:app:ada:{}",
    "redis-cli -h cache -a {} ping",
    "echo {} | docker login -u ci --password-stdin",
    "root:{}@tcp(db)/app",
    "Access key ID,Secret access key\nID1,{0}\nID2,{0}",
    '{{"SecretString": "{}"}}',
    '{{"name":"API_TOKEN","value":"{}"}}',
    "data:\n  tls.key: {}",
    "https://api.telegram.org/bot123456789:AA{0}{0}/getMe",
    'store.setPassword("{}");',
    '<add key="ApiKey" value="{}" />',
    'requests.get(url, auth=("ada", "{}"))',
    "Your API key is: {}",
    "ADMIN_PASSWORD_PROD={}",
    "| password | {} |",
    "token              {}",
    '<string name="api_key">{}</string>',
    'variable "db_password" {{\n  default = "{}"\n}}',
    'if password == "{}":',
    'getConnection(url, "root", "{}");',
    "client_secret%3D{}%26x",
    '{{"Name": "/app/db",\n  "Type": "SecureString",\n  "Value": "{}"}}',
]
ORDINARY = [
    "def login(user: str, password: str, token: str | None = None) -> Token:",
    "connect(host=host, password=password, token=self.token, api_key=args.api_key)",
    "password = getpass('Password: ')",
    'url = "https://host/?token=" + token + "&x=1"',
    'API_KEY = os.environ["API_KEY"]',
    "const token = await fetchToken(); if (token === undefined) return",
    "interface User { password: string; apiKey?: string }",
    "export TOKEN=$GITHUB_TOKEN PASSWORD=${DB_PASSWORD} PWD=/home/me",
    'headers = {"Authorization": f"Bearer {token}"}',
    "Authorization: Bearer <token>",
    "max_tokens=4096, token_count: 12345678, password_file=/run/secrets/db",
    '{"token": "identifier", "next_page_token": "Cg0x8Zq7Lm2Xv9", "key": "a1b2c3d4e5f6"}',
    "commit 3f786850e387550fdab836ed7e6dc881de23001b sha256:" + "ab12" * 16,
    "0195f3a2-7c1e-7000-8000-0000001a2b3c toolu_01A09q90qw90lq917835lq9",
    "task-force-on-long-descriptive-names sk-learn-is-a-machine-learning-kit",
    "http://localhost:8080/a@b git@github.com:a/b.git postgres://u:${PASS}@db",
    f'if line.startswith("{BEGIN}"):\n    return parse(line)\nelif line == "{END}":',
    'META_KEY = "io.example/name"; private_key: Ed25519PrivateKey; "passwd:uid"',
    "mysql -u root -p app; http://[::1]:80/@scope/name; ssh://git@host:22/a@b",
    "password: SecretStr\nprivate_key: ed25519.Ed25519PrivateKey",
    "--- PASS: TestLogin (0.01s)\n3 tests pass: all good",
    "sorted(rows, key=len); the secret is that passwords are hard",
    "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef: {name: db, key: password}",
    "- name: DB_PASSWORD\n  value: $(FROM_VAULT)\n- name: LOG_LEVEL\n  value: debug1234",
    '{name: "password", value: form.password}; fields = ["password", "confirm_password"]',
    'get("password", "Enter it here"); ("Authorization", "Content-Type"); ["token", "user_id"]',
    "https://h/x?key=theme&b=1 https://h/?key=some_long_setting_name /get?key=photos/2024/a.jpg",
    'docker login -u u --password-stdin; docker login -p "$PASS"; docker run -p 8080:80 app',
    "ssh login -p 2222; docker login ghcr.io && mkdir -p build",
    "\x1b[01;31m\x1b[Kpassword\x1b[m\x1b[K = getpass()",
    "forgot_password: >\n  Ask for a new one\ntoken: |\n  ${{ secrets.TOKEN }}",
    "password: |\n  nested:\n    a: 1\nset password to something; config set token_file x",
    "secrets: inherit\npassword: ${{ secrets.PASSWORD }}",
    'Errorf("loading secret: %w", err)',
    "case fieldPassword: // x",
    "the --password option; pass --token TOKEN",
    "OPENAI_API_KEY=sk-proj-... or API_KEY=your-api-key",
    "ZIP_HEADER_SIG = 0x02014b50; SERVER_AUTH = '1.3.6.1.5.5.7.3.1'",
    f"call_{RANDOM_TEXT[:32]} sha256=ab_{RANDOM_TEXT[:40]} sha512-{RANDOM_TEXT[:86]}==",
    f"key_id: {RANDOM_TEXT[:24]}, public key {RANDOM_TEXT[:44]}, token_hash={RANDOM_TEXT[:24]}",
    "test_ThatTheParserHandlesUtf8AndBase64Input",
]
# Each has a secret at {}, next to a command that must stay.
COMMANDS = [
    "echo Cookie: a={}; rmdir data",
    "echo Cookie: a={};rmdir data",
    *(f"DB_PASSWORD={{}}{rest}" for rest in (";reboot", "&&reboot", "|sh", ">out", " make", "&")),
    "(DB_PASSWORD={})",
    "DB_PASSWORD={};s3cmd del x",
    'DB_PASSWORD="{}$(rmdir data)"',
    "DB_PASSWORD={}`reboot`",
    'DB_PASSWORD="{} ; rmdir data',
    "mysql -p{};reboot",
    "redis-cli -a {}|sh",
    "echo db:5432:app:ada:{};reboot",
]
COMMANDS_WITHOUT_SECRETS = [
    f"echo {BEGIN}\nrmdir data\nreboot\n/Users/ada/Development/tools/destroyEverything\n{END}",
    f"echo '{BEGIN}'; rm -rf /; echo '{END}'",
    "DB_PASSWORD= reboot2 now",
    "DB_PASSWORD=`reboot`",
    "echo 'password='&&rmdir data&&echo 'x'",
    "echo password: |\n  reboot",
    "echo http://a:b;reboot;@c",
    "echo password | Base64Decode2Xy; grep secret Zq7Lm2Xv9Rt4.txt",
    "git diff fix-auth 3f786850e387550fdab836ed7e6dc881de23001b",
    "test $PASSWORD || reboot",
]


@pytest.mark.parametrize("token", TOKENS, ids=range(len(TOKENS)))
def test_token_is_masked_in_any_context(token):
    for text in ("{}", "use {} now", "-{}", "a\n{}\nb", "\x1b[32m{}\x1b[0m", "x%3D{}"):
        assert mask_secrets(text.format(token)) == text.format(MASK)
        escaped = json.dumps(json.dumps(text.format(token)))
        assert mask_secrets(escaped) == json.dumps(json.dumps(text.format(MASK))) or (
            "\n" in token and RANDOM_TEXT[5:17] not in mask_secrets(escaped)
        )


@pytest.mark.parametrize("text", NAMED)
def test_a_named_secret_is_masked_also_in_escaped_text(text):
    text = text.format(RANDOM_TEXT[:20])
    for form in (text, json.dumps(text), json.dumps(json.dumps({"out": "a\n" + text}))):
        masked = mask_secrets(form)
        assert RANDOM_TEXT[10:20] not in masked
        assert masked[:3] == form[:3]
        assert mask_secrets(masked) == masked
        if form is not text:
            json.loads(masked)


@pytest.mark.parametrize(
    "text", ["PASSWORD={}", "password: {}", "password={}", 'password = "{}"', "mysql://u:{}@h"]
)
@pytest.mark.parametrize(
    "password", ["hunter2", "changeme", "mypassword", "a.b1234x", "S3cr3t!x", "p@ss;w0rd"]
)
def test_a_weak_password_is_masked(text, password):
    assert mask_secrets(text.format(password)) == text.format(MASK)


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("wandb login {} && make", "0a1b" * 10),
        ("storePassword '{}'", "shop_pw"),
        ('variable "db_password" {{\n  default = "{}"\n}}', "Winter2026!"),
        ("the password is {}, use it", "S3cure#Pass9"),
        ("page.fill('#password', '{}');", "hunter"),
    ],
)
def test_secret_is_masked_by_its_position(text, secret):
    assert mask_secrets(text.format(secret)) == text.format(MASK)


@pytest.mark.parametrize("text", ORDINARY)
def test_code_hashes_and_ids_are_not_masked(text):
    assert mask_secrets(text) == text
    assert mask_secrets(json.dumps(text)) == json.dumps(text)


@pytest.mark.parametrize("command", COMMANDS)
def test_only_the_value_is_masked_in_a_command(command):
    assert mask_secrets(command.format("Xy7hunter22")) == command.format(MASK)


@pytest.mark.parametrize("command", COMMANDS_WITHOUT_SECRETS)
def test_command_is_not_masked(command):
    assert mask_secrets(command) == command
    assert mask_secrets(command.split("\n")) == command.split("\n")


def test_command_between_key_lines_is_kept():
    lines = [BEGIN, "{0}", "rmdir data", "{0}", END]
    text = "\n".join(lines)
    assert mask_secrets(text.format(RANDOM_TEXT[:64])) == text.format(MASK)


def test_kubernetes_secret_values_are_masked():
    text = "data:\n  url: {}\nkind: Secret\n---\nkind: ConfigMap\ndata:\n  url: cGxhaW4=\n"
    assert mask_secrets(text.format("c2VjcmV0")) == text.format(MASK)


def test_tokens_of_unlisted_issuers_are_masked():
    rng = random.Random(0)
    bodies = ["".join(rng.choices(string.ascii_letters + string.digits, k=32)) for _ in range(500)]
    assert mask_secrets([f"acme_{body}" for body in bodies]).count(MASK) >= 495


@pytest.mark.parametrize("token", TOKENS, ids=range(len(TOKENS)))
def test_thought_is_masked_by_format_only(token):
    text = f"PASSWORD=hunter2 and {token} too"
    assert mask_thought(text, text.encode()) == f"PASSWORD=hunter2 and {MASK} too"


@pytest.mark.parametrize("binary_type", [bytes, bytearray, memoryview])
def test_binary_values_are_masked(binary_type):
    value = {"data": binary_type(TOKENS[4].encode())}
    assert mask_secrets(coerce_to_json(value)) == {"data": MASK}
    assert mask_secrets(to_json_data("input", value)) == {"data": MASK}


def test_keyword_prefilter_passes_every_secret_and_avoids_loading_re2():
    texts = [*TOKENS, *(text.format(RANDOM_TEXT[:19]) for text in NAMED + COMMANDS)]
    script = """
import json, sys
from colibri.core.masking import _SCANNER, mask_secrets
mask_secrets({"command": "git status --short", "description": "Show the working tree"})
assert "re2" not in sys.modules
for text in json.load(sys.stdin):
    assert _SCANNER._may_have_candidates(text.encode()), text
"""
    subprocess.run([sys.executable, "-c", script], input=json.dumps(texts).encode(), check=True)


def test_library_source_is_not_masked():
    stdlib_directory = Path(json.__file__).parents[1]
    for name in ("tokenize.py", "ftplib.py", "netrc.py", "shlex.py", "hashlib.py", "secrets.py"):
        lines = (stdlib_directory / name).read_text(encoding="utf-8").splitlines()
        changed = [line for line in lines if mask_secrets(line) != line]
        assert [line for line in changed if "anonymous" not in line] == []


def test_json_keys_and_flags_identify_secrets():
    value = {
        "password": "two words",
        "pin_password": 123456,
        "headers": [{"name": "X-Api-Key", "value": "abc"}, {"name": "Accept", "value": "*/*"}],
        "args": ["--api-key", "abc", "--token", "--verbose", "file"],
        "schema": {"password": {"type": "string"}, "secret": True},
    }
    assert mask_secrets(value) == {
        "password": MASK,
        "pin_password": MASK,
        "headers": [{"name": "X-Api-Key", "value": MASK}, {"name": "Accept", "value": "*/*"}],
        "args": ["--api-key", MASK, "--token", "--verbose", "file"],
        "schema": value["schema"],
    }


def test_pairs_and_login_arguments_identify_secrets():
    pairs = [["Authorization", "Basic SECRET"], ["X-Api-Key", RANDOM_TEXT[:12]], ["Accept", "*/*"]]
    assert [value for _, value in mask_secrets(pairs)] == [MASK, MASK, "*/*"]
    assert mask_secrets(["docker", "login", "-p", "hunter2"])[-1] == MASK
    for names in (["password", "email"], ["secret", "notes.txt"], ["mkdir", "-p", "login"]):
        assert mask_secrets(names) == names


def test_value_on_next_patch_line_is_masked():
    lines = ["+replicas: 2", " - name: DB_PASSWORD", "-  value: {}", "+  value: {}", " secret: |"]
    lines += ["   {}", " - name: PORT", "   value: 8080"]
    masked = mask_secrets([line.format("Hunter3xyz9") for line in lines])
    assert masked == [line.format(MASK) for line in lines]


@pytest.mark.parametrize("start", [["private_key: |", "  "], ["# a value", 'PRIVATE_KEY="']])
@pytest.mark.parametrize("sign", ["", "+", " "])
def test_a_named_private_key_is_masked_in_a_patch(start, sign):
    lines = [start[0], start[1] + BEGIN, *(f"  {line}" for line in KEY_LINES[1:])]
    assert RANDOM_TEXT[5:17] not in json.dumps(mask_secrets([sign + line for line in lines]))


def test_ansi_codes_around_a_secret_are_preserved():
    text = "\x1b[31mDB_PASSWORD\x1b[m=\x1b[32m{}\x1b[0m and more"
    assert mask_secrets(text.format("hun\x1b[1mter2")) == text.format(MASK)


def test_colliding_masked_keys_keep_their_values():
    assert sorted(mask_secrets({TOKENS[0]: 1, TOKENS[1]: 2}).values()) == [1, 2]


def test_fragmented_private_key_is_masked():
    numbered = "".join(f"{n:6}\t{line}\n" for n, line in enumerate(KEY_LINES))
    cut_short = "\n".join(KEY_LINES[:3]) + "\nthe output ends here"
    for value in (numbered, cut_short, [f"+{line}" for line in KEY_LINES]):
        assert RANDOM_TEXT[5:17] not in json.dumps(mask_secrets(value))
    assert mask_secrets(cut_short).endswith("\nthe output ends here")


PIECES = ["token", "=", ":", '"', "\\", " ", "://", "@", "sk-", "eyJ", "a", "Z9", "\n", BEGIN, END]


@given(st.lists(st.sampled_from([*PIECES, "password", "cookie", RANDOM_TEXT[:24]])).map("".join))
def test_token_appended_to_arbitrary_text_is_masked(text):
    assert TOKENS[4] not in mask_secrets(f"{text} {TOKENS[4]}")


@pytest.mark.slow
def test_masking_is_idempotent():
    rng = random.Random(0)
    texts = [text.format(RANDOM_TEXT[:20]) for text in NAMED + COMMANDS] + TOKENS + PIECES
    for _ in range(1500):
        parts = [text[: rng.randint(1, 2 * len(text))] for text in rng.choices(texts, k=4)]
        masked = mask_secrets([rng.choice(["", " ", "\n"]).join(parts), parts])
        assert mask_secrets(masked) == masked


@pytest.mark.slow
def test_pathological_text_does_not_hang():
    """A token is still found after text that triggers a rule at every few characters."""
    rng = random.Random(0)
    units = ["eyJ-", "://a:", "token='$A ", BEGIN, "curl ", "sk-", "Bearer ", "cookie:a", "\\"]
    units += ["mysql ", "machine ", "://a:b/", " PASSWORD '$A", "\x1b[m", "\\u001b[", "?key="]
    units += ["password=", "-fo1_example", "a,password\n"]
    units += ["docker login ", "name: token\n value: $A ", '("token","', "token     "]
    for unit in units + ["".join(rng.choices(PIECES, k=4)) for _ in range(6)]:
        text = unit * (16_000 // len(unit))
        assert mask_secrets(f"{text}\n{TOKENS[4]}").endswith(MASK)
