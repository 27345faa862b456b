# tests/protocol_test.go appends this file to the client in docs/protocol.md. The arguments are the name of a function
# below, and a directory in a mount.
import select
import sys


def refusal(*arguments):
    try:
        call(*arguments)
    except DaemonError as error:
        return error
    raise AssertionError(f"{arguments} has succeeded")


def replies_to(mount, data):
    """Sends raw bytes, and returns every reply."""
    connection, _ = connect(mount)
    with connection, connection.makefile("rb") as replies:
        connection.sendall(data)
        return [json.loads(line) for line in replies]


def commands(mount):
    content = os.urandom(1 << 20)
    for name in "one", "two":
        with open(os.path.join(mount, name), "wb") as file:
            file.write(content)
    _, status = call(mount, "sync", {"with_mappings": True})
    assert status["state"] == "serving" and from_text(status["mountpoint"]) == mount, status
    assert status["device"] == os.stat(mount).st_dev and status["usage"]["logical_bytes"] == 2 << 20, status
    assert call(mount, "measure")[0]["plain_bytes"] == 2 << 20

    outcome, _ = call(mount, "dedup", {"inodes": [os.stat(mount).st_ino]})
    assert outcome["blocks_changed"] == 16 and outcome["stored_bytes_after"] == 1 << 20, outcome
    assert call(mount, "recompress", {"inodes": [os.stat(mount + "/one").st_ino]})[0]["files"] == 1
    call(mount, "compact")
    steps = []
    report, _ = call(mount, "check", progress=lambda done, total: steps.append(done))
    assert report["blocks"] == 16 and not report.get("damaged_files") and steps, (report, steps)

    names = ["café", "\ufffd"]
    for name in names:
        assert from_text(call(mount, "create-snapshot", {"name": to_text(name)})[0]["name"]) == name
        assert os.path.isdir(f"{mount}/.snapshots/{name}")
    listed = [snapshot["name"] for snapshot in call(mount, "list-snapshots")[0]["snapshots"]]
    assert listed == ["café", {"base64": "77+9"}], listed
    os.remove(mount + "/one")
    restored, _ = call(mount, "restore-snapshot", {"name": "café"})
    assert os.path.exists(mount + "/one") and restored["undo_loss"] == "", restored
    _, status = call(mount, "delete-snapshot", {"name": restored["undo"]["name"]})
    assert status["usage"]["snapshots"] == 2, status


def errors(mount):
    [reply] = replies_to(mount, b'{"version": 2, "command": {"of": "another form"}}\n')
    assert reply["error"]["code"] == "unsupported-version" and reply["error"]["versions"] == [1], reply
    for line in b"hello", b"[]", b'{"version": 1, "command": "sync", "colour": 1}', b'{"version": 1, "command": "sync"} {}':
        [reply] = replies_to(mount, line + b"\n")
        assert reply["error"]["code"] == "bad-request", reply

    for line in (
        b'{"version": 1, "Command": "sync"}',
        b'{"VERSION": 1, "command": "sync"}',
        b'{"version": 1}',
        b'{"command": "sync"}',
    ):
        [reply] = replies_to(mount, line + b"\n")
        assert reply["error"]["code"] == "bad-request" and "mount again" not in reply["error"]["messages"][0], reply
    for command, args, words in [
        ("create-snapshot", {"name": 5}, '"name" in the arguments must be a string'),
        ("create-snapshot", {"name": {"BASE64": "YQ=="}}, '"name" in the arguments must be a string'),
        ("create-snapshot", {"NAME": "a"}, 'did you mean "name"?'),
        ("create-snapshot", ["a"], "must be one JSON object"),
        ("dedup", {"inodes": [-1]}, "an integer that is not negative"),
        ("dedup", {}, '"inodes"'),
        ("sync", {"with_mappings": 1}, "true or false"),
        ("enable-features", {}, '"names"'),
        ("enable-features", {"names": ["fileflags"]}, "did you mean file-flags?"),
    ]:
        mistake = refusal(mount, command, args)
        assert mistake.code == "bad-request" and words in mistake.args[0], mistake
        assert "mount again" not in mistake.args[0] and "Go " not in mistake.args[0], mistake
    for command in "dedup", "recompress":
        for number in 0, 123456:
            missing = refusal(mount, command, {"inodes": [1, number]})
            assert missing.code == "failed" and f"inode number {number}" in missing.args[0], missing
    assert "" not in call(mount, "describe")[1].get("options", [])

    unknown = refusal(mount, "defragment")
    assert unknown.code == "unknown-command" and "mount again" in unknown.args[0], unknown
    for args in {"name": "a", "dry_run": True}, {"name": 7}, {"name": os.fsdecode(b"\xff")}, {"name": {"base64": "?"}}:
        assert refusal(mount, "create-snapshot", args).code == "bad-request", args
    for command in "create-snapshot", "delete-snapshot", "restore-snapshot":
        assert refusal(mount, command, {"name": "a/b"}).code == "failed", command
    assert refusal(mount, "restore-snapshot").code == "failed"
    assert refusal(mount, "dedup", {"inodes": [2**64 - 1]}).code == "failed"
    assert not call(mount, "list-snapshots")[0].get("snapshots")

    call(mount, "create-snapshot", {"name": "s"})
    with open(mount + "/open", "w"):
        assert refusal(mount, "restore-snapshot", {"name": "s"}).code == "busy"

    # An update without a list must not pass for one with an empty list.
    last = replies_to(mount, b'{"version": 1, "command": "hold"}\n{"keep_segments": [1]}\n{}\n')[-1]
    assert last["error"]["code"] == "bad-request", last


def read_only(mount):
    assert refusal(mount, "compact").code == "read-only"


def whole_volume(mount):
    [reply] = replies_to(mount, b'{"version": 1, "command": "describe", "ticket": "guessed"}\n')
    assert reply["error"]["code"] == "ticket-needed" and "status" not in reply, reply
    call(mount, "create-snapshot", {"name": "from-a-container"})


def subtree(directory):
    assert call(directory, "describe")[1]["state"] == "serving"
    assert refusal(directory, "list-snapshots").code == "subtree-only"


def other_user(mount):
    assert refusal(mount, "describe").code == "wrong-user"
    assert refusal(mount, "dedup", {"inodes": [1]}).code == "wrong-user"
    _, status = call(mount, "greet")
    assert {key for key, value in status.items() if is_set(value)} == {"state", "mountpoint", "device"}, status


def is_set(value):
    return any(map(is_set, value.values())) if isinstance(value, dict) else bool(value)


def self_service(mount):
    connection, name = connect(mount)
    connection.close()
    own, proof = os.stat(mount + "/own").st_ino, os.getxattr(mount + "/own", "user.gpufs.proof." + name).decode()
    assert call(mount, "recompress", {"inodes": [own], "proofs": [proof]})[0]["files"] == 1
    assert refusal(mount, "recompress", {"inodes": [own]}).code == "bad-request"
    for other in int(os.environ["HIDDEN"]), 123456:
        assert refusal(mount, "dedup", {"inodes": [other], "proofs": [proof]}).code == "wrong-user"
        args = {"inodes": [own], "proofs": [proof], "base": other, "base_proof": proof}
        assert refusal(mount, "delta", args).code == "wrong-user"
    assert refusal(mount, "name-snapshots", {"proof": proof}).code == "wrong-user"

    # The base is a directory. That error is not written for users, so they get a general one.
    base_proof = os.getxattr(mount, "user.gpufs.proof." + name).decode()
    error = refusal(
        mount, "delta", {"inodes": [own], "proofs": [proof], "base": os.stat(mount).st_ino, "base_proof": base_proof}
    )
    assert error.code == "failed" and "daemon log" in str(error), error

    # Only eight of these are admitted, so the daemon answers one of them unasked.
    idle = [connect(mount)[0] for _ in range(9)]
    [answered, *_], _, _ = select.select(idle, [], [], 25)
    assert json.loads(answered.makefile("rb").readline())["error"]["code"] == "busy"


def hold_and_exit(mount):
    def start(command, last_type):
        connection, _ = connect(mount)
        connection.sendall(json.dumps({"version": 1, "command": command}).encode() + b"\n")
        replies = map(json.loads, connection.makefile("rb"))
        assert any(reply["type"] == last_type for reply in replies)
        return replies

    hold, exiting = start("hold", "holding"), start("await-exit", "accepted")
    os.kill(call(mount, "describe")[1]["pid"], 15)
    assert next(hold)["error"]["code"] == "not-serving"
    last = next(exiting)
    assert last["type"] == "result" and last["status"]["state"] == "finishing", last


globals()[sys.argv[1]](sys.argv[2])
