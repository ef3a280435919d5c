"""A real Kubernetes API server on loopback, and a stand-in node that runs pods' commands here.

A kubelet needs a container runtime. The stand-in speaks its protocol for `exec` and for logs.
"""

import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from tests.support.projects import ROOT
from tests.support.servers import free_port, wait_until

NAMESPACE = "data"
#: The role `pod-launcher` of Airflow's official Helm chart.
RULES = [
    {"apiGroups": [""], "resources": [resource], "verbs": verbs.split()}
    for resource, verbs in {
        "pods": "create list get patch watch delete",
        "pods/log": "get",
        "pods/exec": "create get",
        "events": "list",
    }.items()
]
#: Each image that can be pulled, and what `python` is in it.
IMAGES = {"sqlmesh": [sys.executable], "bare": [sys.executable, "-S", "-I"]}
IMAGES["slow"] = IMAGES["limited"] = IMAGES["sqlmesh"]


class Container:
    def __init__(self, spec):
        assert spec.command == ["python"]
        self._spec, self.log = spec, b""
        self.process = self._start(spec.args, subprocess.DEVNULL)
        for stream in (self.process.stdout, self.process.stderr):
            background(self._keep, stream)
        background(self._end_children_with_it)

    def _start(self, arguments, stdin):
        variables = {variable.name: variable.value for variable in self._spec.env or ()}
        return subprocess.Popen(
            [*IMAGES[self._spec.image], *arguments],
            env={"SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true", "PYTHONPATH": ROOT, **variables},
            cwd="/",
            bufsize=0,
            start_new_session=True,
            stdin=stdin,
            **dict.fromkeys(["stdout", "stderr"], subprocess.PIPE),
        )

    def _keep(self, stream):
        while data := stream.read(4096):
            self.log += data

    def execute(self, socket, command):
        def copy(number, stream):
            while data := stream.read(4096):
                with suppress(Exception):
                    socket.send(number + data)

        def close_at_its_end():
            for copier in copiers:
                copier.join()
            socket.close()

        assert command[0] == "python"
        process = self._start(command[1:], subprocess.PIPE)
        copiers = [background(copy, b"\1", process.stdout), background(copy, b"\2", process.stderr)]
        background(close_at_its_end)
        with suppress(Exception), process.stdin:
            for frame in socket:
                process.stdin.write(frame[1:])

    def end(self, grace):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace)
        self.process.kill()

    def _end_children_with_it(self):
        self.process.wait()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    @property
    def state(self):
        status = self.process.poll()
        if status is None:
            return {"running": {}}
        return {"terminated": {"exitCode": 128 - status if status < 0 else status}}


def background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class Node:
    def __init__(self, api):
        self.api, self.containers, self.specs = api, {}, []
        self.stopped, self._states = threading.Event(), {}

    def pods(self):
        return self.api.list_namespaced_pod(NAMESPACE).items

    def work(self):
        while not self.stopped.wait(0.1):
            for pod in self.pods():
                # The pod may have gone meanwhile.
                with suppress(Exception):
                    self._tend(pod, pod.metadata.name, pod.spec.containers[0])
        for container in self.containers.values():
            container.end(0)

    def _tend(self, pod, name, spec):
        if not pod.spec.node_name:
            self.specs.append(pod)
            body = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "here"}}
            self.api.create_namespaced_pod_binding(name, NAMESPACE, body, _preload_content=False)
        if pod.metadata.deletion_timestamp:
            if name in self.containers:
                self.containers[name].end(pod.metadata.deletion_grace_period_seconds)
            self.api.delete_namespaced_pod(name, NAMESPACE, grace_period_seconds=0)
            return
        age = time.time() - pod.metadata.creation_timestamp.timestamp()
        if spec.image not in IMAGES or (spec.image == "slow" and age < 3):
            state = {"waiting": {"reason": "ErrImagePull", "message": "no such image"}}
        elif spec.image == "limited" and age < 7:
            why = "toomanyrequests: rate limit" if age < 5 else "Back-off pulling image"
            state = {"waiting": {"reason": "ImagePullBackOff", "message": why}}
        else:
            if name not in self.containers:
                self.containers[name] = Container(spec)
            state = self.containers[name].state
        if self._states.get(name) != state:
            status = {"name": spec.name, "image": spec.image, "imageID": "", "state": state}
            statuses = [{**status, "ready": "running" in state, "restartCount": 0}]
            patch = [{"op": "add", "path": "/status/containerStatuses", "value": statuses}]
            self.api.patch_namespaced_pod_status(name, NAMESPACE, patch)
            self._states[name] = state

    def answer(self, connection, request):
        _, what, _, name, _ = request.path.split("/")
        if what == "containerLogs":
            return connection.respond(200, self.containers[name].log.decode())
        if self.containers[name].process.poll() is not None:
            return connection.respond(500, "container not running")
        return None

    def execute(self, socket):
        address = urlsplit(socket.request.path)
        container = self.containers[address.path.split("/")[3]]
        container.execute(socket, parse_qs(address.query)["command"])


@contextmanager
def _running(program, folder, **flags):
    if not shutil.which(program):
        pytest.skip(f"needs {program}, which conda-forge has in kubernetes-server and etcd")
    command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
    with (folder / f"{program}.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _kubeconfig(folder, port, user):
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/tls.crt"}
    config = {
        "current-context": "here",
        "clusters": [{"name": "here", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": f"{user}-token"}}],
        "contexts": [{"name": "here", "context": {"cluster": "here", "user": user}}],
    }
    (folder / f"{user}.yaml").write_text(yaml.safe_dump(config))
    return str(folder / f"{user}.yaml")


@contextmanager
def kubernetes(folder: Path):
    """Yields the node. Its `connection` is for Airflow, and may do only what `RULES` allow."""
    from kubernetes import client, config
    from websockets.sync.server import serve

    key, certificate = folder / "tls.key", folder / "tls.crt"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=here -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    (folder / "tokens").write_text("admin-token,admin,1,system:masters\nairflow-token,airflow,2\n")
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, node_port = free_port(), free_port()
    with ExitStack() as stack:
        urls = {"listen_client_urls": store, "advertise_client_urls": store}
        stack.enter_context(
            _running("etcd", folder, data_dir=folder / "etcd", listen_peer_urls=peers, **urls)
        )
        server = _running(
            "kube-apiserver",
            folder,
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            disable_admission_plugins="ServiceAccount",
            service_account_issuer="here",
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
        )
        process = stack.enter_context(server)
        admin = config.new_client_from_config(_kubeconfig(folder, port, "admin"))
        api, rbac = client.CoreV1Api(admin), client.RbacAuthorizationV1Api(admin)

        def is_up():
            assert process.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            with suppress(Exception):
                return api.create_namespace({"metadata": {"name": NAMESPACE}})

        wait_until(is_up, pause=0.5)
        named = {"metadata": {"name": "airflow"}}
        rbac.create_namespaced_role(NAMESPACE, {**named, "rules": RULES})
        group = {"apiGroup": "rbac.authorization.k8s.io", "name": "airflow"}
        binding = {"roleRef": {**group, "kind": "Role"}, "subjects": [{**group, "kind": "User"}]}
        rbac.create_namespaced_role_binding(NAMESPACE, {**named, **binding})
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": node_port}},
        }
        api.create_node({"metadata": {"name": "here"}, "status": status})

        node, tls = Node(api), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        options = {"subprotocols": ["v4.channel.k8s.io"], "process_request": node.answer}
        kubelet = stack.enter_context(
            serve(node.execute, "127.0.0.1", node_port, ssl=tls, **options)
        )
        background(kubelet.serve_forever)
        stack.callback(background(node.work).join)
        stack.callback(node.stopped.set)
        extra = {"kube_config_path": _kubeconfig(folder, port, "airflow"), "namespace": NAMESPACE}
        node.connection = json.dumps({"conn_type": "kubernetes", "extra": extra})
        yield node
