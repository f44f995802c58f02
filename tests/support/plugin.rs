//! vcluster's side of the plugin protocol.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, json, value::RawValue};
use tonic::{Status, transport::Channel};

use super::{
    SECOND,
    process::{Process, free_port, plugin_process, scratch},
    within,
};

/// Every message of the protocol but one begins with a string.
#[derive(Message)]
pub struct Text(#[prost(string, tag = "1")] pub String);

#[derive(Message)]
pub struct Mutate {
    #[prost(string, tag = "1")]
    pub api_version: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub object: String,
    #[prost(string, tag = "4")]
    pub hook: String,
}

#[derive(Message)]
pub struct Mutated {
    #[prost(string, tag = "1")]
    pub object: String,
    #[prost(bool, tag = "2")]
    pub mutated: bool,
}

pub struct Plugin {
    /// A shell that stands in for vcluster as the plugin's parent. It ends only with a plugin that has cleaned up.
    pub parent: Process,
    pub socket: PathBuf,
    pub port: u16,
    client: PluginClient,
    directory: tempfile::TempDir,
}

#[derive(Clone)]
pub struct PluginClient(Channel);

impl std::ops::Deref for Plugin {
    type Target = PluginClient;

    fn deref(&self) -> &PluginClient {
        &self.client
    }
}

impl Plugin {
    pub async fn start(binary: &str) -> Self {
        Self::with_credentials(binary, None).await
    }

    /// The virtual cluster's kubeconfig, and the host's.
    pub async fn with_credentials(binary: &str, kubeconfigs: Option<[String; 2]>) -> Self {
        Self::launch(binary, "", kubeconfigs, json!({}), "").await
    }

    /// With a flag for `plugin install`, more of what `Initialize` brings, and the plugin's `config`.
    pub async fn launch(
        binary: &str,
        flag: &str,
        kubeconfigs: Option<[String; 2]>,
        init: Value,
        config: &str,
    ) -> Self {
        Self::launch_in(scratch(), binary, flag, kubeconfigs, init, config).await
    }

    /// With another plugin in vcluster's chain.
    pub async fn beside_another(binary: &str) -> Self {
        let directory = scratch();
        std::fs::create_dir_all(directory.path().join("a/other")).unwrap();
        Self::launch_in(directory, binary, "", None, json!({}), "").await
    }

    async fn launch_in(
        directory: tempfile::TempDir,
        binary: &str,
        flag: &str,
        kubeconfigs: Option<[String; 2]>,
        init: Value,
        config: &str,
    ) -> Self {
        let mut shell = Command::new("sh");
        shell.args([
            "-c",
            r#""$0" plugin install a/b $1 && { a/b/plugin & echo $! >pid; wait; [ ! -e pod-status-syncer* ] || sleep 600; }"#,
            binary,
            flag,
        ]);
        shell.env("PLUGIN_CONFIG", config).env("POD_NAME", "demo-0");
        shell.current_dir(&directory).env("TMPDIR", directory.path()).env("VCLUSTER_PLUGIN", "vcluster");
        let parent = Process::start(&mut shell, &directory.path().join("log")).unwrap();
        let line = within(60 * SECOND, "the handshake", async || {
            Some(parent.log()).filter(|log| log.ends_with('\n'))
        })
        .await;
        let socket =
            line.strip_prefix("1|1|unix|").and_then(|rest| rest.strip_suffix("|grpc\n")).expect(&line);
        let channel = tonic::transport::Endpoint::from_shared(format!("unix://{socket}"))
            .unwrap()
            .connect()
            .await
            .unwrap();
        let plugin = Self {
            socket: Path::new(socket).into(),
            parent,
            port: free_port(),
            client: PluginClient(channel),
            directory,
        };
        let mut config = init;
        (config["port"], config["syncerConfig"]) = (plugin.port.into(), "aHVudGVyMg==".into());
        for (key, kubeconfig) in
            ["syncerConfig", "workloadConfig"].into_iter().zip(kubeconfigs.into_iter().flatten())
        {
            config[key] = BASE64_STANDARD.encode(kubeconfig).into();
        }
        plugin.call::<_, ()>("/pluginv2.Plugin/Initialize", Text(config.to_string())).await.unwrap();
        plugin
    }

    pub fn pid(&self) -> u32 {
        std::fs::read_to_string(self.directory.path().join("pid")).unwrap().trim().parse().unwrap()
    }

    /// The process that serves the hooks.
    pub async fn child(&self) -> u32 {
        within(60 * SECOND, "the plugin's child", async || plugin_process(self.pid())).await
    }

    /// The lines that vcluster would pass on, and that hold `part`.
    pub fn logged(&self, part: &str) -> Vec<String> {
        let log = self.parent.log();
        let lines = log.split_inclusive('\n').skip(1).filter(|line| line.ends_with('\n')).inspect(|line| {
            assert!(["[INFO] ", "[WARN] ", "[ERROR] "].iter().any(|level| line.starts_with(level)), "{line}");
        });
        lines.filter(|line| line.contains(part)).map(str::to_owned).collect()
    }

    pub async fn logs_once(&self, part: &str) -> String {
        within(60 * SECOND, &format!("the plugin's log line {part:?}"), async || self.logged(part).pop())
            .await
    }
}

impl PluginClient {
    pub async fn call<In, Out>(&self, method: &'static str, request: In) -> Result<Out, Status>
    where
        In: Message + 'static,
        Out: Message + Default + 'static,
    {
        let mut grpc = tonic::client::Grpc::new(self.0.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let codec = tonic_prost::ProstCodec::default();
        grpc.unary(tonic::Request::new(request), method.parse().unwrap(), codec)
            .await
            .map(tonic::Response::into_inner)
    }

    pub async fn mutate(&self, hook: &str, object: String) -> Result<Mutated, Status> {
        let request = Mutate { api_version: "v1".into(), kind: "Pod".into(), object, hook: hook.into() };
        self.call("/pluginv2.Plugin/Mutate", request).await
    }

    /// The pod as vcluster holds it after a hook.
    pub async fn hook(&self, hook: &str, pod: &Value) -> Result<Value, Status> {
        let (reply, mut pod) = (self.mutate(hook, as_go_sends(pod)).await?, pod.clone());
        let reply = if reply.mutated { reply.object } else { pod.to_string() };
        decode_over(&mut pod, "", serde_json::from_str(&reply).unwrap());
        Ok(pod)
    }
}

/// A typed object has `kind` first. Any other is a map, whose keys Go sorts.
pub fn as_go_sends(object: &Value) -> String {
    let mut members = object.as_object().unwrap().clone();
    let type_meta = ["kind", "apiVersion"].map(|key| Some(format!("{:?}:{},", key, members.remove(key)?)));
    format!("{{{}{}", String::from_iter(type_meta.into_iter().flatten()), &json!(members).to_string()[1..])
}

impl Drop for Plugin {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the plugin's log ends with:\n{}", self.parent.log_tail());
        }
    }
}

/// An object's members in order, repeats included.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

/// Go's `json.Unmarshal` into a value that is in use, followed by `omitempty` for the own fields
/// of a status and of resources: what is left out stays, elements are merged into, and null clears no plain string or number.
fn decode_over(target: &mut Value, name: &str, json: &RawValue) {
    match json.get().as_bytes()[0] {
        b'{' => {
            let Members(members) = serde_json::from_str(json.get()).unwrap();
            let mut fields: BTreeMap<String, Value> =
                serde_json::from_value(target.take()).unwrap_or_default();
            members
                .into_iter()
                .for_each(|(key, json)| decode_over(fields.entry(key.clone()).or_default(), &key, json));
            if name == "metadata" {
                fields.retain(|_, value| !value.is_null());
            } else if name == "status" || name == "resources" {
                fields.retain(|_, value| !(value.is_null() || *value == "" || *value == 0));
            }
            *target = json!(fields);
        }
        b'[' => {
            let elements: Vec<&RawValue> = serde_json::from_str(json.get()).unwrap();
            let mut old: Vec<Value> = serde_json::from_value(target.take()).unwrap_or_default();
            old.resize(elements.len(), Value::Null);
            old.iter_mut().zip(elements).for_each(|(element, json)| decode_over(element, "", json));
            *target = old.into();
        }
        b'n' if (target.is_string() || target.is_number()) && !name.ends_with("Time") => {}
        _ => {
            *target = serde_json::from_str(json.get()).unwrap();
            let is_time = name.ends_with("Time") || name == "time";
            let has_year = target.as_str().is_none_or(|time| time.find('-') == Some(4));
            assert!(!is_time || has_year, "Go cannot parse the {name} {target}");
        }
    }
}
