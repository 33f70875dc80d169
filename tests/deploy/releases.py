"""An installed release and a kubelet for it that runs each container's own command line.

Pods come from the real controllers, so they have passed admission. A container runs as a process of the
image's user, with its ServiceAccount's real token. Only what belongs to a node is translated: mount paths
become folders, and ports become free ones.
"""

import base64
import contextlib
import re
import secrets
import subprocess
import tempfile
from pathlib import Path

from tests.deploy.gateway import rights_in
from tests.deploy.helm import CHART, NAME, helm
from tests.servers import processes

ACCOUNT_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


def rights_of(account, namespace):
    """What the API server itself says that the account may do there, beyond what every account may."""
    review = {"spec": {"namespace": namespace}}
    reply = account.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", review)
    return {
        each for each in rights_in(reply["status"]["resourceRules"]) if "selfsubject" not in each.resource
    }


class Release:
    def __init__(self, control_plane, gateway, image, namespace):
        self.api, self.gateway, self.image, self.namespace = control_plane, gateway, image, namespace
        self.ports = {port: processes.free_port() for port in (8080, 8443, 8501, 4180)}
        self.service_ca = None  # what OpenShift puts beside the token
        self._cleanup = contextlib.ExitStack()
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="release-")))
        self._folder.chmod(0o755)
        self._accounts = {}
        self.store = self._writable("store")
        control_plane.create_namespace(namespace, labels=RESTRICTED)

    def close(self):
        self._cleanup.close()

    def install(self, installer=None, **values):
        kubeconfig = (installer or self.api).kubeconfig
        where = (f"--kubeconfig={kubeconfig}", f"--namespace={self.namespace}")
        if installer:  # a tenant, who may make no CRD
            where += ("--skip-crds",)
        notes, warnings = helm("upgrade", "--install", NAME, CHART, *where, values=values)
        assert "PodSecurity" not in warnings
        return notes

    def account(self, suffix=""):
        if suffix not in self._accounts:
            found = self.api.get("ServiceAccount", NAME + suffix, self.namespace)
            self._accounts[suffix] = self.api.account_of(found)
        return self._accounts[suffix]

    def secret(self, name):
        return self._data("secret", name)

    def start_job(self, suffix=""):
        """The pods of one run of a CronJob, as `kubectl create job --from` starts it."""
        spec = self.api.get("CronJob", NAME + suffix, self.namespace)["spec"]["jobTemplate"]["spec"]
        metadata = {"name": f"run-{secrets.token_hex(3)}", "namespace": self.namespace}
        self.api.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
        return self._pods(f"job-name={metadata['name']}", spec.get("parallelism", 1))

    def pod_of(self, component):
        return self._pods(f"app.kubernetes.io/component={component}", 1)[0]

    def run_job(self, suffix=""):
        """Runs the CronJob to its end, and gives what its containers printed."""
        pods, output = self.start_job(suffix), ""
        spec = pods[0]["spec"]
        for together in (*([each] for each in spec.get("initContainers", [])), spec["containers"]):
            started = [self.start(pod, each) for pod in pods for each in together]
            for container in started:
                assert container.process.wait(300) == 0, container.log
                output += container.log
        return output

    def run_as(self, suffix, *arguments):
        """`recommend` with one of the release's accounts, for those that the chart runs nothing under."""
        spec = {"serviceAccountName": NAME + suffix, "volumes": []}
        pod = {"metadata": {"name": secrets.token_hex(3)}, "spec": spec}
        container = self.start(pod, {"command": ["recommend"], "args": list(map(str, arguments))})
        container.process.wait(300)
        return container

    def start(self, pod, container, *, loopback=True, program=None):
        """`loopback` narrows a wildcard address. `program` stands for another image's entry point."""
        mounts = self._mounts(pod, container)
        variables = self._variables(pod, container)

        def translate(text):
            text = re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)
            paths = "|".join(map(re.escape, mounts))
            text = re.sub(rf"(?<![^= ])({paths})(?![^/ ])", lambda m: str(mounts[m[1]]), text)
            text = re.sub(r"(?<=[=: ])(8080|8443|8501|4180)\b", lambda m: str(self.ports[int(m[1])]), text)
            return text.replace("=0.0.0.0", "=127.0.0.1") if loopback else text

        env = self.image.env | {name: translate(value) for name, value in variables.items()}
        env |= dict.fromkeys(("HOME", "TMPDIR"), str(mounts.get("/tmp", "/nonexistent")))
        env |= {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.gateway.port),
            "GPU_RIGHTSIZER_SERVICE_ACCOUNT_DIR": str(mounts[ACCOUNT_PATH]),
        }
        command = [program] if program else [translate(word) for word in container["command"]]
        command += map(translate, container.get("args", []))
        running = Container(command, env, self.image.user, self._folder / secrets.token_hex(4))
        self._cleanup.callback(running.kill)
        return running

    def _pods(self, selector, count):
        def made():
            pods = self.api.list("Pod", self.namespace, labelSelector=selector)
            return pods if len(pods) == count else None

        return self.api.wait_for(made, f"{count} pods with {selector}")

    def _variables(self, pod, container):
        variables = {}
        for source in container.get("envFrom", []):
            variables |= self._data("secret", source["secretRef"]["name"])
        for each in container.get("env", []):
            if secret := each.get("valueFrom", {}).get("secretKeyRef"):
                variables[each["name"]] = self._data("secret", secret["name"])[secret["key"]]
            elif "valueFrom" in each:
                section, key, _ = re.split(r"\['|'\]", each["valueFrom"]["fieldRef"]["fieldPath"])
                variables[each["name"]] = pod["metadata"][section.removeprefix("metadata.")][key]
            else:
                variables[each["name"]] = each["value"]
        return variables

    def _mounts(self, pod, container):
        name, volumes = pod["metadata"]["name"], {each["name"]: each for each in pod["spec"]["volumes"]}
        mounts = {ACCOUNT_PATH: self._files(f"{name}-account", self._account_files(pod["spec"]))}
        for mount in container.get("volumeMounts", []):
            volume = volumes[mount["name"]]
            if "persistentVolumeClaim" in volume:
                assert self.api.find("PersistentVolumeClaim", *self._claim(volume))
                folder = self.store
            elif "emptyDir" in volume:
                folder = self._writable(f"{name}-{mount['name']}")
            else:
                own, files = f"{name}-{mount['name']}", self._projected(volume["projected"])
                paths = f'"{mount["mountPath"]}/', f'"{self._folder / own}/'  # as the settings name them
                folder = self._files(own, {path: text.replace(*paths) for path, text in files.items()})
            mounts[mount["mountPath"]] = folder
        return mounts

    def _claim(self, volume):
        return volume["persistentVolumeClaim"]["claimName"], self.namespace

    def _account_files(self, spec):
        if spec.get("automountServiceAccountToken") is False:
            return {}
        token = self.account(spec["serviceAccountName"].removeprefix(NAME)).token
        files = {"token": token, "ca.crt": self.api.ca_file.read_text(), "namespace": self.namespace}
        return files | ({"service-ca.crt": self.service_ca.read_text()} if self.service_ca else {})

    def _projected(self, projected):
        files = {}
        for source in projected["sources"]:
            ((kind, reference),) = source.items()
            data = self._data(kind, reference["name"])
            files |= {item["path"]: data[item["key"]] for item in reference.get("items", [])} or data
        return files

    def _data(self, kind, name):
        if kind == "configMap":
            return self.api.get("ConfigMap", name, self.namespace)["data"]
        data = self.api.get("Secret", name, self.namespace)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _files(self, name, files):
        folder = self._folder / name
        if not folder.exists():
            folder.mkdir()
            for path, text in files.items():
                (folder / path).write_text(text)
        return folder

    def _writable(self, name):
        (self._folder / name).mkdir(exist_ok=True)
        self.image.own(self._folder / name)
        return self._folder / name


class Container:
    def __init__(self, command, env, user, log):
        self._log = log
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(command, env=env, cwd="/", umask=0o022, **streams, **user)

    @property
    def log(self):
        return self._log.read_text()

    def wait_until(self, url, status=200, **options):
        """The first reply with that status."""

        def answered():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(OSError), processes.direct_session() as session:
                reply = session.get(url, timeout=30, allow_redirects=False, **options)
                return [reply] if reply.status_code == status else None

        return processes.wait_for(answered, url, processes.START_TIMEOUT_S)[0]

    def stop(self):
        """Its exit status after SIGTERM."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop()
        self.process.kill()
        self.process.wait()
