"""Find the keys and logins of well-known programs, and the sockets that give access to them, to hide them."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from crewboard.models.settings.schema import AgentKind, AgentSettings
from crewboard.scheduler.sandbox.known_paths import KnownPaths
from crewboard.scheduler.sandbox.path_utils import (
    get_ancestors,
    list_entries,
    list_symlinks,
    resolve_existing_paths,
    resolve_paths,
)

# In the syntax of KnownPaths.expand_patterns.
_KEY_PATHS = """
    ~/.ssh $SSH_AUTH_SOCK ~/.keychain $RUNTIME/ssh-agent.socket $RUNTIME/openssh_agent $RUNTIME/gcr
    ~/.gnupg $GNUPGHOME $RUNTIME/gnupg $CONFIG/sops $SOPS_AGE_KEY_FILE ~/.pki
"""
_GIT_CREDENTIAL_PATHS = """
    ~/.netrc $NETRC ~/.authinfo ~/.git-credentials $CONFIG/git/credentials ~/.git-credential-cache
    $CACHE/git/credential $VSCODE_GIT_IPC_HANDLE ~/.gcm $CONFIG/gh $GH_CONFIG_DIR $CONFIG/hub $CONFIG/glab-cli
    $CONFIG/tea ~/.subversion/auth
"""
_AWS_PATHS = "~/.aws $AWS_SHARED_CREDENTIALS_FILE $AWS_CONFIG_FILE $AWS_WEB_IDENTITY_TOKEN_FILE"
_GOOGLE_PATHS = "$CONFIG/gcloud $CLOUDSDK_CONFIG $GOOGLE_APPLICATION_CREDENTIALS"
_AZURE_PATHS = "~/.azure $AZURE_CONFIG_DIR"
_HOSTING_PATHS = """
    ~/.boto ~/.gsutil ~/.s3cfg ~/.oci $CONFIG/doctl $CONFIG/hcloud $CONFIG/rclone ~/.fly/config.yml ~/.cloudflared
    ~/.wrangler $CONFIG/.wrangler $CONFIG/netlify $DATA/com.vercel.cli $CONFIG/configstore/firebase-tools.json
    $CONFIG/stripe ~/.databrickscfg ~/.vault-token ~/.terraformrc ~/.terraform.d/credentials.tfrc.json
    ~/.pulumi/credentials.json ~/.pgpass ~/.my.cnf ~/.mylogin.cnf
"""
_CONTAINER_PATHS = """
    ~/.docker/config.json $DOCKER_CONFIG/config.json ~/.dockercfg $CONFIG/containers/auth.json
    $RUNTIME/containers/auth.json $REGISTRY_AUTH_FILE ~/.kube $KUBECONFIG ~/.minikube $CONFIG/helm $CONFIG/argocd
    /run/secrets $CREDENTIALS_DIRECTORY
"""
_PUBLISHING_PATHS = """
    ~/.pypirc $CONFIG/pypoetry/auth.toml $DATA/uv/credentials ~/.cargo/credentials
    ~/.cargo/credentials.toml ~/.gem/credentials $DATA/gem/credentials $CONFIG/composer/auth.json ~/.kaggle
    ~/.huggingface $CACHE/huggingface/token $CACHE/huggingface/stored_tokens
"""
_PASSWORD_PATHS = """
    $DATA/keyrings $RUNTIME/keyring $DATA/kwalletd $DATA/python_keyring ~/.password-store $PASSWORD_STORE_DIR
    $DATA/gopass ~/.1password $CONFIG/op $CONFIG/1Password $CONFIG/Bitwarden
    ~/.bash_history ~/.zsh_history $DATA/fish/fish_history
"""
_BROWSER_AND_CHAT_PATHS = """
    ~/.mozilla $CONFIG/mozilla ~/.librewolf ~/.thunderbird $CONFIG/google-chrome $CONFIG/google-chrome-beta
    $CONFIG/chromium $CONFIG/BraveSoftware $CONFIG/microsoft-edge $CONFIG/vivaldi $CONFIG/opera ~/.var/app
    ~/snap/firefox ~/snap/chromium ~/snap/thunderbird $DATA/TelegramDesktop $CONFIG/Signal $CONFIG/Slack
    $CONFIG/discord
"""
_CREDENTIAL_PATHS = (
    _KEY_PATHS,
    _GIT_CREDENTIAL_PATHS,
    _AWS_PATHS,
    _GOOGLE_PATHS,
    _AZURE_PATHS,
    _HOSTING_PATHS,
    _CONTAINER_PATHS,
    _PUBLISHING_PATHS,
    _PASSWORD_PATHS,
    _BROWSER_AND_CHAT_PATHS,
)
_NPM_TOKEN_PATTERN = re.compile(rb"(_auth\w*|_password) *= *[\"']?[^$\s\"']")
# Created in a temporary directory, with a new name for each login session.
_SESSION_CREDENTIAL_PREFIXES = ("ssh-", "krb5cc_")

# An agent that reaches its model through a cloud provider needs the user's credentials for it. An environment flag or a
# model prefix identifies the provider.
_CLOUD_PROVIDERS = (
    (_AWS_PATHS, ("CLAUDE_CODE_USE_BEDROCK",), ("bedrock/", "amazon-bedrock/")),
    (_GOOGLE_PATHS, ("CLAUDE_CODE_USE_VERTEX", "GOOGLE_GENAI_USE_VERTEXAI"), ("vertex_ai", "google-vertex")),
    (_AZURE_PATHS, ("CLAUDE_CODE_USE_FOUNDRY",), ()),
)


class CredentialPaths:
    def __init__(self, known_paths: KnownPaths, agents: Iterable[AgentSettings]) -> None:
        self._known_paths = known_paths
        self._credential_stores = known_paths.expand_patterns(*_CREDENTIAL_PATHS)
        self._login_paths = known_paths.list_login_paths(AgentKind.COMMAND)
        self._login_paths += [
            path
            for agent in agents
            for path in known_paths.apply_agent_env(agent).list_login_paths(agent.kind)
        ]

    def find_hidden_paths(
        self, agent: AgentSettings | None, allowed: set[Path]
    ) -> tuple[set[Path], set[Path]]:
        """Return the paths to hide from a job, and the paths inside them that remain visible."""
        allowed = allowed | resolve_paths(self._iter_agent_credentials(agent) if agent else ())
        stores = resolve_existing_paths(
            [*self._credential_stores, *self._iter_session_credentials(), *self._iter_npm_credentials()]
        )
        existing = stores | resolve_existing_paths(self._login_paths)
        # A variable may point to any path, such as the home directory or /dev/null.
        essential = resolve_paths([self._known_paths.home, *self._known_paths.temporary_directories])
        existing -= {
            *essential,
            *(parent for path in essential for parent in get_ancestors(path)),
            Path(os.devnull),
        }
        # Allowing an ancestor of a store, such as the home directory, does not expose the store.
        allowed_stores = existing & allowed
        hidden = {path for path in existing - allowed if allowed_stores.isdisjoint(get_ancestors(path))}
        # A key may be a symlink to a file in the user's dotfiles.
        file_links = filter(os.path.isfile, list_symlinks(hidden & stores))
        hidden |= resolve_paths(file_links) - allowed
        return hidden, resolve_existing_paths(
            path for path in allowed if not hidden.isdisjoint(get_ancestors(path))
        )

    def _iter_session_credentials(self) -> Iterator[Path]:
        for entry in chain.from_iterable(map(list_entries, self._known_paths.temporary_directories)):
            # Any user can create a symlink here, and could use it to hide an arbitrary path.
            if entry.name.startswith(_SESSION_CREDENTIAL_PREFIXES) and not entry.is_symlink():
                yield Path(entry)

    def _iter_npm_credentials(self) -> Iterator[Path]:
        """Yield .npmrc only if it contains a token, since package installation needs its other settings."""
        with suppress(OSError):
            if _NPM_TOKEN_PATTERN.search((file := self._known_paths.home / ".npmrc").read_bytes()):
                yield file

    def _iter_agent_credentials(self, agent: AgentSettings) -> Iterator[Path]:
        """Yield the login paths of the agent's program and cloud provider, and any path in its `env`."""
        known_paths = self._known_paths.apply_agent_env(agent)
        yield from known_paths.list_login_paths(agent.kind)
        for paths, flag_variables, model_prefixes in _CLOUD_PROVIDERS:
            is_selected_by_model = agent.model is not None and agent.model.startswith(model_prefixes)
            if is_selected_by_model or any(map(known_paths.is_flag_enabled, flag_variables)):
                yield from known_paths.expand_patterns(paths)
        yield from known_paths.expand_patterns(*(f"${name}" for name in agent.env))
