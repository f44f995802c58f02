//! Kubeconfigs that kubectl takes or refuses, with kubectl itself as the reference.

use std::{fs, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    scene::*,
    support::{
        lab::{kubeconfig, token},
        process::{Process, free_port, scratch},
        tunnels::Tunnels,
    },
};

/// The server picks one of those that `serve` makes by the name that it is asked for.
const CERTIFICATES: &str = r#"
set -e
p256='-newkey ec -pkeyopt ec_paramgen_curve:P-256' p521='-newkey ec -pkeyopt ec_paramgen_curve:P-521'
new() { name=$1; shift; openssl req -x509 -nodes -days 1 -keyout $name.key -out $name.crt "$@"; }
leaf='-addext basicConstraints=CA:FALSE'
new ca $p256 -subj /CN=ca
new ca521 $p521 -subj /CN=ca521
new client521 $p521 -subj /CN=syncer -CA ca.crt -CAkey ca.key $leaf
openssl ecparam -name prime256v1 -genkey -out v1.key
openssl req -new -key v1.key -subj /CN=syncer | openssl x509 -req -CA ca.crt -CAkey ca.key -days 1 -out v1.crt
openssl req -new -x509 -key v1.key -subj /CN=syncer -CA ca.crt -CAkey ca.key -days 1 -out v3.crt
openssl x509 -in v1.crt -noout -text | grep -q 'Version: 1 '
serve() { name=$1; shift; new $name -subj /CN=$name -addext subjectAltName=DNS:$name.test "$@"; }
serve issued $p256 -CA ca.crt -CAkey ca.key $leaf
serve own -newkey rsa:2048
serve foreign $p256 -addext extendedKeyUsage=clientAuth
serve by521 $p256 -CA ca521.crt -CAkey ca521.key $leaf
serve key521 $p521 -CA ca.crt -CAkey ca.key $leaf
printf 'admin-token,admin,1,system:masters\nsyncer-token,syncer,2\ncaf\303\251,syncer,2\n' >tokens
"#;

enum Expected {
    Works,
    /// kubectl refuses it too.
    Refused(&'static str),
    /// Only kubectl can do this.
    Explained(&'static str),
    /// Only we can.
    Forgiven,
}

use Expected::*;

struct Bench {
    scene: Scene,
    files: tempfile::TempDir,
    /// Of the virtual API server.
    url: String,
    address: Value,
}

impl Bench {
    async fn start() -> Self {
        let files = scratch();
        let mut openssl = command("sh", &["-c", CERTIFICATES]);
        openssl.current_dir(&files);
        let made = run(openssl).await;
        assert_eq!(made.code, 0, "{}", made.stderr);
        let mut expired = rcgen::CertificateParams::new(["expired.test".to_owned()]).unwrap();
        (expired.not_after, expired.is_ca) =
            (rcgen::date_time_ymd(2001, 1, 1), rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained));
        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(files.path().join("expired.crt"), expired.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(files.path().join("expired.key"), key.serialize_pem()).unwrap();

        let at = files.path().display();
        let served = ["issued", "own", "foreign", "by521", "key521", "expired"].map(|name| {
            format!("--tls-sni-cert-key={at}/{name}.crt,{at}/{name}.key:{name}.test,{name}.wrong")
        });
        let flags = served
            .into_iter()
            .chain([format!("--client-ca-file={at}/ca.crt"), format!("--token-auth-file={at}/tokens")]);
        let flags = flags.map(|flag| &*flag.leak()).collect::<Vec<_>>().leak();
        let mut scene = Scene::private(Flavor { flags, ..Flavor::default() }, Flavor::default()).await;
        scene.pair("web").await;
        let (url, address) = (scene.lab().virt.url(), scene.lab().virt.address());
        Self { scene, files, url, address }
    }

    fn file(&self, name: &str) -> String {
        self.files.path().join(name).display().to_string()
    }

    async fn kubectl_works(&self, file: &Path, environment: &[(&str, &str)]) -> bool {
        let mut kubectl = command("kubectl", &["get", "--raw=/api/v1/pods", "--request-timeout=10s"]);
        kubectl.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("KUBECONFIG", file);
        kubectl.envs(environment.iter().copied()).stdin(std::process::Stdio::null());
        run(kubectl).await.code == 0
    }

    async fn ours(&self, flags: &[&str], environment: &[(&str, &str)]) -> Output {
        let mut status = self.scene.command("status", &[&["-o", "json"], flags].concat());
        status.envs(environment.iter().copied());
        run(status).await
    }

    async fn expect(&self, config: Value, environment: &[(&str, &str)], expected: Expected) {
        let file = self.scene.write("virtual", config.to_string());
        let (kubectl, Output { code, stdout, stderr }) =
            (self.kubectl_works(&file, environment).await, self.ours(&[], environment).await);
        let case = format!("{}\n{}\n{environment:?}\n{stderr}", config["clusters"], config["users"]);
        assert_eq!(kubectl, matches!(expected, Works | Explained(_)), "kubectl: {case}");
        match expected {
            Works | Forgiven => assert!(stdout.contains(r#""pairs": 1"#), "{case}"),
            Refused(part) | Explained(part) => assert!(code == 2 && stderr.contains(part), "{part}: {case}"),
        }
        assert!(!stderr.contains("panicked") && !stderr.contains("hunter2"), "{case}");
    }
}

/// A user whose credential plugin prints this status. It notes each run in the file that `$RUNS` names.
fn printing(status: Value) -> Value {
    let version = "client.authentication.k8s.io/v1beta1";
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string();
    let args =
        json!(["-c", r#"echo "$KUBERNETES_EXEC_INFO" >>"${RUNS:-/dev/null}"; printf %s "$0""#, credential]);
    json!({"exec": {"apiVersion": version, "command": "sh", "args": args, "provideClusterInfo": true}})
}

#[tokio::test]
async fn a_credential_plugin_runs_once_and_again_when_its_token_expires() {
    let scene = Scene::new().await;
    scene.pair("web").await;
    for (name, expires, is_once) in [("lasting", "2999-01-01T00:00:00Z", true), ("expired", TIME, false)] {
        let user = printing(json!({"token": "syncer-token", "expirationTimestamp": expires}));
        scene.write("virtual", kubeconfig(proxied(&scene.virt_proxy.url), user, "").to_string());
        let mut status = scene.command("status", &[]);
        status.env("RUNS", scene.file(name));
        assert_eq!(run(status).await.code, 1);
        let runs = fs::read_to_string(scene.file(name)).unwrap();
        let info: Value = serde_json::from_str(runs.lines().next().unwrap()).unwrap();
        assert_eq!(
            (runs.lines().count() == 1, &info["spec"]["cluster"]["server"]),
            (is_once, &json!(scene.virt_proxy.url))
        );
    }
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

#[tokio::test]
#[ignore = "needs kubectl and openssl; .ci/run runs it"]
async fn tools_certificates_and_credentials_work_as_with_kubectl() {
    let bench = Bench::start().await;
    let (usual, syncer) = (|| bench.address.clone(), || token("syncer"));
    let served = |name: &str, authority: &str| json!({"server": bench.url, "tls-server-name": name, "certificate-authority": bench.file(&format!("{authority}.crt"))});
    let client = |certificate: &str, key: &str| json!({"client-certificate": bench.file(certificate), "client-key": bench.file(key)});
    let authority = BASE64_STANDARD.decode(text(&bench.address["certificate-authority-data"])).unwrap();
    let broken = [b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n", &authority[..]].concat();
    let wrapped = BASE64_STANDARD
        .encode([b"# ours\n", &authority[..]].concat())
        .as_bytes()
        .chunks(64)
        .map(String::from_utf8_lossy)
        .collect::<Vec<_>>()
        .join("\n");
    let mut empty = (usual(), syncer());
    for key in ["certificate-authority", "tls-server-name", "proxy-url"] {
        empty.0[key] = "".into();
    }
    for key in ["client-certificate-data", "client-key-data", "tokenFile", "username", "as"] {
        empty.1[key] = "".into();
    }
    let read = |name| fs::read_to_string(bench.file(name)).unwrap();
    let mislabelled = bench.scene.write("mislabelled", read("v1.key").replace("EC PRIVATE", "RSA PRIVATE"));
    let failing = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "false"});
    let absent =
        with(with(failing.clone(), "command", "no-such-program"), "installHint", "Install it with brew");

    for (cluster, user, expected) in [
        (usual(), client("v1.crt", "v1.key"), Works),
        (usual(), client("v1.crt", "client521.key"), Refused("client key")),
        (usual(), client("issued.crt", "ca.key"), Refused("is not that of its client certificate")),
        (
            usual(),
            client("client521.crt", "client521.key"),
            Explained("not P-521. Issue another, or run `kubectl proxy`"),
        ),
        (served("issued.test", "ca"), syncer(), Works),
        (served("issued.test", "issued"), syncer(), Explained("not the server's own certificate")),
        (served("own.test", "own"), syncer(), Explained("marked as an authority")),
        (served("issued.wrong", "ca"), syncer(), Refused("not valid for name")),
        (served("expired.test", "expired"), syncer(), Refused("expired")),
        (served("foreign.test", "foreign"), syncer(), Refused("certificate")),
        (
            served("issued.test", "own"),
            syncer(),
            Refused("is not from the kubeconfig's certificate-authority"),
        ),
        (served("own.test", "ca"), syncer(), Refused("certificate")),
        (
            served("by521.test", "ca521"),
            syncer(),
            Explained("not P-521. Check the authority, or run `kubectl proxy`"),
        ),
        (served("key521.test", "ca"), syncer(), Explained("not P-521. Give it another key")),
        (json!({"server": bench.url, "insecure-skip-tls-verify": true}), syncer(), Works),
        (with(usual(), "insecure-skip-tls-verify", true), syncer(), Refused("remove one")),
        (with(usual(), "server", bench.url.trim_start_matches("https://")), syncer(), Refused("not a URL")),
        (with(usual(), "certificate-authority-data", wrapped), syncer(), Works),
        (
            with(usual(), "certificate-authority-data", BASE64_STANDARD.encode(broken)),
            syncer(),
            Explained("certificate"),
        ),
        (empty.0, empty.1, Works),
        (usual(), json!({"token": "caf\u{e9}"}), Works),
        (usual(), json!({"token": "hunter2\u{e9}"}), Refused("rejects the credentials")),
        (usual(), json!({"tokenFile": bench.scene.write("marked", "\u{feff}syncer-token\r\n")}), Forgiven),
        (usual(), with(syncer(), "tokenFile", bench.file("absent")), Works),
        (usual(), with(syncer(), "exec", failing), Works),
        (usual(), json!({"exec": absent}), Refused("Install it with brew")),
        (usual(), with(token("admin"), "as", "syncer"), Works),
        (
            usual(),
            with(with(token("admin"), "as", "jos\u{e9}"), "as-groups", ["system:masters"]),
            Explained("not ASCII"),
        ),
        (usual(), printing(json!({"token": "caf\u{e9}"})), Explained("odd character")),
        (usual(), printing(json!({"token": "hunter2\nx"})), Refused("line break")),
        (
            usual(),
            json!({"client-certificate": bench.file("v1.crt"), "client-key": mislabelled}),
            Explained("PEM label"),
        ),
        (
            usual(),
            printing(json!({"clientCertificateData": read("v1.crt"), "clientKeyData": read("v1.key")})),
            Explained("X.509 v1"),
        ),
        (
            usual(),
            printing(json!({"clientCertificateData": read("v3.crt"), "clientKeyData": read("v1.key")})),
            Works,
        ),
        (usual(), json!({}), Refused("got no credentials")),
    ] {
        bench.expect(kubeconfig(cluster, user, ""), &[], expected).await;
    }
    let without_users = with(kubeconfig(usual(), syncer(), ""), "users", Value::Null);
    bench.expect(without_users, &[], Refused(r#"names the user "lab", which it does not have"#)).await;

    let mut with_nulls =
        kubeconfig(with(usual(), "extensions", Value::Null), with(syncer(), "exec", Value::Null), "");
    with_nulls["preferences"] = json!({"colors": null, "extensions": [{"name": "a", "extension": null}]});
    for (list, unused) in [
        ("users", json!({"name": "old", "user": {"auth-provider": {"name": "oidc", "config": null}}})),
        (
            "users",
            json!({"name": "older", "user": {"auth-provider": {"name": "", "config": {"id-token": null}}, "as-groups": [null]}}),
        ),
        (
            "users",
            json!({"name": "cli", "user": {"exec": {"command": "x", "args": null, "env": [{"name": "A", "value": ""}], "provideClusterInfo": null}}}),
        ),
        ("users", json!({"name": "", "user": null})),
        ("contexts", json!({"name": "empty", "context": {"cluster": "", "user": null}})),
        ("clusters", Value::Null),
    ] {
        with_nulls[list].as_array_mut().unwrap().push(unused);
        bench.expect(with_nulls.clone(), &[], Works).await;
    }
    with_nulls["contexts"].as_array_mut().unwrap().push(json!({"context": {}}));
    bench.expect(with_nulls, &[], Explained("an entry with no name")).await;

    let (port, admin) = (free_port(), kubeconfig(usual(), token("admin"), ""));
    let mut proxy = command("kubectl", &["proxy", &format!("--port={port}")]);
    proxy.env("KUBECONFIG", bench.scene.write("proxy", admin.to_string()));
    let _proxy = Process::start(&mut proxy, &bench.scene.file("proxy.log")).unwrap();
    let server = format!("http://127.0.0.1:{port}");
    eventually("kubectl proxy", async || Api::plain(&server).try_get("/version").await.is_ok()).await;
    let dummy = json!({"username": "any", "password": "hunter2"});
    bench.expect(kubeconfig(json!({"server": server}), dummy, ""), &[], Works).await;
}

#[tokio::test]
#[ignore = "needs root, for a pod's files; .ci/run runs it"]
async fn tools_in_a_pod_only_run_prefers_the_pods_credentials_to_a_kubeconfig() {
    let mut scene = Scene::new().await;
    let own = &scene.lab().host;
    let (authority, port) = (own.authority.pem(), own.port.to_string());
    fs::create_dir(scene.file("account")).unwrap();
    for (name, content) in [("ca.crt", &*authority), ("token", "admin-token"), ("namespace", "of-the-pod")] {
        scene.write(&format!("account/{name}"), content);
    }
    let in_pod = |args: &[&str], kubeconfig: bool| {
        let script = r#"mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
            cp -r "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@""#;
        let mut command = command("unshare", &["--mount", "sh", "-c", script]);
        command.arg(scene.file("account")).arg(BINARY).args(args).env("HOME", scene.file("account"));
        command.envs([("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", &port)]);
        command.env("KUBECONFIG", if kubeconfig { scene.file("host") } else { Default::default() });
        command
    };
    for subcommand in ["check", "status", "wait"] {
        let stderr = run(in_pod(&[subcommand], false)).await.stderr;
        assert!(stderr.contains("no vcluster in the namespace of-the-pod"), "{stderr}");
        let before = scene.host_proxy.all_seen(|_| true).len();
        let stderr = run(in_pod(&[subcommand], true)).await.stderr;
        assert!(
            !stderr.contains("of-the-pod") && scene.host_proxy.all_seen(|_| true).len() > before,
            "{stderr}"
        );
    }
    let virtual_file = format!("--virtual-kubeconfig={}", scene.file("virtual").display());
    let daemon = Daemon::spawn(&mut in_pod(&["run", "--vcluster-name=demo", &virtual_file], true));
    assert_eq!(daemon.logs_once("starting").await["host_server"], format!("https://127.0.0.1:{port}"));
}

#[tokio::test]
#[ignore = "needs kubectl and openssl; .ci/run runs it"]
async fn tools_proxies_are_taken_and_left_as_with_kubectl() {
    let bench = Bench::start().await;
    let tunnels = Tunnels::start(&bench.url).await;
    let [http, socks] = ["http", "socks5"].map(|scheme| format!("{scheme}://me:hunter2@{}", tunnels.address));
    let dead = format!("http://me:hunter2@127.0.0.1:{}", free_port());
    // This address leads to the same server, and does not count as loopback.
    let remote = with(
        with(bench.address.clone(), "server", bench.url.replace("127.0.0.1", "0.0.0.0")),
        "tls-server-name",
        "api.test",
    );
    let [local, remote] = [&bench.address, &remote].map(|cluster| {
        move |proxy: &str| kubeconfig(with(cluster.clone(), "proxy-url", proxy), token("syncer"), "")
    });
    let basic = BASE64_STANDARD.encode("me:hunter2");

    for (config, environment, through) in [
        (local(&socks), vec![], Some("hunter2")),
        (local(&format!("socks5://{}", tunnels.address)), vec![], Some("")),
        (local(&http), vec![("NO_PROXY", "*")], Some(&*basic)),
        (local(""), vec![("HTTPS_PROXY", &*dead)], None),
        (remote(""), vec![("https_proxy", &*tunnels.address)], Some("CONNECT 0.0.0.0")),
        (remote(""), vec![("HTTPS_PROXY", &*socks), ("NO_PROXY", "other,,")], Some("hunter2")),
        (remote(""), vec![("HTTPS_PROXY", &*dead), ("no_proxy", "other, 0.0.0.0/8,")], None),
        (remote(""), vec![("HTTP_PROXY", &*dead), ("ALL_PROXY", &*dead)], None),
    ] {
        bench.expect(config, &environment, Works).await;
        let requests = tunnels.take_requests();
        // One at least is kubectl's, and one ours.
        assert_eq!(requests.len() >= 2, through.is_some(), "{environment:?}: {requests:?}");
        assert!(
            requests.iter().all(|request| through.is_some_and(|part| request.contains(part))),
            "{requests:?}"
        );
    }
    bench.expect(local("ftp://me:hunter2@127.0.0.1:1"), &[], Refused("proxy-url is not")).await;
    bench
        .expect(remote(""), &[("HTTPS_PROXY", &dead)], Refused("(through the proxy http://127.0.0.1:"))
        .await;
    assert_eq!(bench.ours(&["--virtual-no-proxy"], &[("HTTPS_PROXY", &dead)]).await.code, 1);
}

#[tokio::test]
async fn no_token_goes_over_plain_http() {
    let scene = Scene::new().await;
    let server = json!({"server": scene.virt_proxy.url.replace("https:", "http:")});
    scene.write("virtual", kubeconfig(server.clone(), token("syncer"), "").to_string());
    let Output { code, stderr, .. } = scene.run("status", &[]).await;
    assert!(code == 2 && stderr.contains("got no credentials"), "{stderr}");
    // Impersonation goes along all the same.
    scene.write("virtual", kubeconfig(server, with(token("admin"), "as", "syncer"), "").to_string());
    scene.virt.grant("system:anonymous", None, &[("", "users", "impersonate")]).await;
    let code = scene.run("status", &[]).await.code;
    scene.virt.grant("system:anonymous", None, &[]).await;
    assert_eq!(code, 0);
}

#[tokio::test]
async fn variables_may_be_empty_and_their_lists_loose_and_an_error_names_them() {
    let scene = Scene::new().await;
    let Pair { v, .. } = scene.pair("web").await;
    let status = async |variables: &[(&str, &str)]| {
        let mut status = scene.command("status", &[&v.id(), "-o", "json"]);
        status.envs(variables.iter().map(|(name, value)| (format!("POD_STATUS_SYNCER_{name}"), value)));
        run(status).await
    };
    let (list, namespaces) = (format!(" other/* , {GATE},"), format!("{}, ", scene.host_namespace));
    let empty = ["HOST_CONTEXT", "VIRTUAL_SERVER", "UPWARD_ONLY", "HOST_CONDITION", "LOG_LEVEL", "NAMESPACE"]
        .map(|name| (name, ""));
    let output =
        status(&[&empty[..], &[("RESERVED_CONDITION", &list), ("HOST_NAMESPACE", &namespaces)]].concat())
            .await;
    assert!(output.stdout.contains(r#""owner": "reserved""#), "{}", output.stderr);
    for (name, value) in [
        ("RESERVED_CONDITION", "a, b c"),
        ("LOG_LEVEL", "loud"),
        ("UPWARD_ONLY", "perhaps"),
        ("HOST_NAMESPACE", "A"),
    ] {
        let Output { code, stderr, .. } = status(&[(name, value)]).await;
        assert!(code == 2 && stderr.contains(&format!("POD_STATUS_SYNCER_{name}")), "{stderr}");
    }
}
