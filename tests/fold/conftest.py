import subprocess

import pytest

from tests.repos import git
from tests.running import require


@pytest.fixture
def signing(repo, tmp_path):
    """The repository signs its commits with a new SSH key. Returns a file with a line for each signature."""
    require("ssh-keygen")
    key, signer, signatures = (tmp_path / name for name in ("key", "signer", "signatures"))
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "allowed").write_text(f"tester@example.com {key.with_suffix('.pub').read_text()}")
    signer.write_text(f'#!/bin/sh\n[ "$2" != sign ] || echo >> {signatures}\nexec ssh-keygen "$@"\n')
    signer.chmod(0o755)
    signatures.touch()
    config = {
        "gpg.format": "ssh",
        "gpg.ssh.program": signer,
        "gpg.ssh.allowedSignersFile": tmp_path / "allowed",
    }
    for name, value in {**config, "user.signingKey": key, "commit.gpgSign": "true"}.items():
        git(repo, "config", name, value)
    return signatures
