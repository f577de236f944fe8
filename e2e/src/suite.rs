//! Runs the cluster tests: one shared cluster, and a namespace for each test.
//!
//! libtest can only skip a test for a reason known at compile time, and has no place to stop a
//! shared cluster, so the suite has a `main` of its own.

use std::{
    env,
    fs::File,
    io::{self, Write},
    panic::AssertUnwindSafe,
    path::PathBuf,
    process::ExitCode,
    str::FromStr,
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, anyhow, bail};
use drover_cluster::{Cluster, HelmVersion, KubernetesVersion, Nodes, Provider};
use futures::{FutureExt, future::LocalBoxFuture};
use libtest_mimic::{Arguments, Completion, Trial};
use tokio::sync::OnceCell;

use crate::{TestEnv, binaries, manifests};

/// The variable that chooses the shared cluster: `local`, `simulated`, `zoned`, `kind` or `existing:FILE`.
const PROVIDER: &str = "DROVER_E2E_PROVIDER";
/// With this variable set, only the portable tests are run, which are those that work on any
/// cluster.
pub const PORTABLE_ONLY_VARIABLE: &str = "DROVER_E2E_PORTABLE_ONLY";

/// With this variable set, controllers are installed from their charts.
pub const CHARTS_VARIABLE: &str = "DROVER_E2E_CHARTS";

/// This variable chooses the version of Kubernetes for local clusters.
pub const KUBERNETES_VARIABLE: &str = "DROVER_E2E_KUBERNETES_VERSION";
/// This variable chooses the version of Helm.
pub const HELM_VARIABLE: &str = "DROVER_E2E_HELM_VERSION";

/// This variable names a file that gets the first lines of each failure.
pub const FAILURES_VARIABLE: &str = "DROVER_E2E_FAILURES";

/// This variable names a file that gets a line for each test, with the seconds that it took.
const DURATIONS_VARIABLE: &str = "DROVER_E2E_DURATIONS";

/// The variable and the value that make the suite use `provider`.
pub fn provider_variable(provider: &Provider) -> (&'static str, String) {
    let value = match provider {
        Provider::Local => "local".into(),
        Provider::Simulated => "simulated".into(),
        Provider::Zoned => "zoned".into(),
        Provider::Kind => "kind".into(),
        Provider::Existing(kubeconfig) => format!("existing:{}", kubeconfig.display()),
    };
    (PROVIDER, value)
}

fn chosen_provider() -> Result<Provider> {
    let value = env::var(PROVIDER).unwrap_or_else(|_| "local".into());
    Ok(match (&*value, value.strip_prefix("existing:")) {
        (_, Some(kubeconfig)) => Provider::Existing(kubeconfig.into()),
        ("local", _) => Provider::Local,
        ("simulated", _) => Provider::Simulated,
        ("zoned", _) => Provider::Zoned,
        ("kind", _) => Provider::Kind,
        _ => bail!("{PROVIDER} must be local, simulated, zoned, kind or existing:FILE"),
    })
}

fn parse_variable<T: FromStr<Err = String>>(name: &str) -> Result<Option<T>> {
    let parsed = env::var(name).ok().map(|text| text.parse());
    parsed
        .transpose()
        .map_err(|error| anyhow!("{name}: {error}"))
}

/// Returns the version of Helm that the tests use.
pub fn helm_version() -> Result<HelmVersion> {
    Ok(parse_variable(HELM_VARIABLE)?.unwrap_or_default())
}

/// The error with which a test says why it cannot run on this cluster.
#[derive(Debug, thiserror::Error)]
#[error("skipped: {0}")]
pub struct Skipped(pub String);

/// What a test needs of its cluster.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Needs {
    /// The test needs only its namespace, and is portable.
    Namespace,
    /// The test needs its namespace and pods that really run, and is portable.
    Kubelet,
    /// The test needs the shared local cluster, for its audit log or to watch all namespaces.
    Local,
    /// The test needs the shared local cluster with a real node.
    LocalKubelet,
    /// The test needs a control plane of its own, with a simulated node and no CRDs.
    OwnControlPlane,
    /// The test needs a control plane of its own, with three simulated nodes in zones and the CRDs.
    OwnZones,
    /// The test needs a local cluster of its own, with a real node and no CRDs.
    OwnNode,
}

/// One test.
pub struct Case {
    /// The test's path, such as `sandbox::expires`.
    pub name: String,
    /// What the test needs of its cluster.
    pub needs: Needs,
    /// The test's body.
    pub run: fn(TestEnv) -> LocalBoxFuture<'static, Result<()>>,
}

/// Defines `cases()`, which lists a module's tests under what they need. A test that is left out
/// is dead code, and fails the lint.
#[macro_export]
macro_rules! cases {
    ($($needs:ident: [$($test:ident),* $(,)?]),* $(,)?) => {
        pub fn cases() -> Vec<$crate::suite::Case> {
            let module = module_path!().split_once("::").map_or("", |(_, module)| module);
            vec![$($($crate::suite::Case {
                name: format!("{module}::{}", stringify!($test)),
                needs: $crate::suite::Needs::$needs,
                run: |env| Box::pin($test(env)),
            }),*),*]
        }
    };
}

struct Suite {
    provider: Provider,
    version: Option<KubernetesVersion>,
    binaries: PathBuf,
    /// The first test that needs the shared cluster starts it. If the start fails, every such test
    /// fails.
    shared: OnceCell<Result<Arc<Cluster>, String>>,
}

/// Runs `cases` as the command line asks. In CI, a skipped test fails the run.
pub fn main(cases: Vec<Case>) -> Result<ExitCode> {
    let mut arguments = Arguments::from_args();
    // The tests mostly wait, but each of their pods costs the node some work.
    arguments.test_threads.get_or_insert(4);
    let runtime = tokio::runtime::Runtime::new()?;
    runtime.block_on(async { drover_cluster::clean_up_on_signal() })?;
    let binaries = if arguments.list {
        PathBuf::new()
    } else {
        binaries::build(binaries::Profile::Debug)?
    };
    let suite = Arc::new(Suite {
        provider: chosen_provider()?,
        version: parse_variable(KUBERNETES_VARIABLE)?,
        binaries,
        shared: OnceCell::new(),
    });

    // libtest-mimic takes only one filter, so a list of them is applied here.
    let filters = arguments.filter.take_if(|filter| filter.contains(','));
    let is_wanted = |case: &Case| {
        let is_portable = matches!(case.needs, Needs::Namespace | Needs::Kubelet);
        let matches = |filters: &String| filters.split(',').any(|it| case.name.contains(it));
        (is_portable || env::var_os(PORTABLE_ONLY_VARIABLE).is_none())
            && filters.as_ref().is_none_or(matches)
    };
    let trial = |case: Case| {
        let (suite, runtime) = (suite.clone(), runtime.handle().clone());
        Trial::ignorable_test(case.name.clone(), move || {
            let start = Instant::now();
            let result = runtime
                .block_on(suite.run(&case))
                .map_err(|error| format!("{error:#}"));
            let seconds = start.elapsed().as_secs_f32();
            drop(append_to(
                DURATIONS_VARIABLE,
                &format!("{seconds:.1} {}\n", case.name),
            ));
            Ok(result.inspect_err(|error| drop(append_to_failure_file(&case.name, error)))?)
        })
    };
    let conclusion = libtest_mimic::run(
        &arguments,
        cases.into_iter().filter(is_wanted).map(trial).collect(),
    );
    runtime.block_on(async { drop(suite) });
    if conclusion.num_ignored > 0
        && env::var_os("CI").is_some_and(|ci| !ci.is_empty() && ci != "false")
    {
        bail!(
            "{} tests were skipped, and in CI none may be",
            conclusion.num_ignored
        );
    }
    Ok(conclusion.exit_code())
}

fn append_to_failure_file(test: &str, error: &str) -> io::Result<()> {
    let head: String = error
        .lines()
        .take(12)
        .map(|line| format!("  {line:.600}\n"))
        .collect();
    append_to(FAILURES_VARIABLE, &format!("\n{test}\n{head}"))
}

/// Appends `text` to the file that `variable` names, if the variable is set.
fn append_to(variable: &str, text: &str) -> io::Result<()> {
    let Some(path) = env::var_os(variable) else {
        return Ok(());
    };
    let mut file = File::options().create(true).append(true).open(path)?;
    file.write_all(text.as_bytes())
}

impl Suite {
    async fn run(&self, case: &Case) -> Result<Completion> {
        let cluster = match case.needs {
            Needs::OwnControlPlane => self.start(&Provider::Simulated).await?,
            Needs::OwnZones => self.start_with_crds(&Provider::Zoned).await?,
            Needs::OwnNode if self.provider == Provider::Local => {
                self.start(&Provider::Local).await?
            }
            _ => self.shared().await?,
        };
        if matches!(
            case.needs,
            Needs::Local | Needs::LocalKubelet | Needs::OwnNode
        ) && cluster.audit_log().is_none()
        {
            return Ok(Completion::ignored_with(
                "skipped: it needs a local cluster",
            ));
        }
        if matches!(
            case.needs,
            Needs::Kubelet | Needs::LocalKubelet | Needs::OwnNode
        ) && cluster.nodes() != Nodes::Real
        {
            return Ok(Completion::ignored_with("skipped: it needs a real node"));
        }
        let mut env = TestEnv::create(cluster, self.binaries.clone()).await?;
        if env::var_os(CHARTS_VARIABLE).is_some() {
            env = env.with_charts().await?;
        }
        let result = AssertUnwindSafe((case.run)(env.clone()))
            .catch_unwind()
            .await;
        let removal = env.remove().await;
        let panicked = |panic: Box<dyn std::any::Any + Send>| {
            Err(anyhow!(panic.downcast::<String>().map_or_else(
                |_| "an assertion failed".into(),
                |message| *message
            )))
        };
        let completion = match result.unwrap_or_else(panicked) {
            Ok(()) => Completion::Completed,
            Err(error) if error.is::<Skipped>() => Completion::ignored_with(error),
            Err(error) => bail!("{error:#}{}", env.controller_logs()),
        };
        removal.map(|()| completion)
    }

    async fn start(&self, provider: &Provider) -> Result<Arc<Cluster>> {
        Ok(Arc::new(
            Cluster::start_version(provider, self.version).await?,
        ))
    }

    async fn start_with_crds(&self, provider: &Provider) -> Result<Arc<Cluster>> {
        let cluster = self.start(provider).await?;
        manifests::install_all_crds(&cluster.client()).await?;
        Ok(cluster)
    }

    async fn shared(&self) -> Result<Arc<Cluster>> {
        let start = async {
            let cluster = self.start_with_crds(&self.provider).await?;
            let version = cluster.client().apiserver_version().await?.git_version;
            eprintln!(
                "The shared cluster is up, with Kubernetes {version} and {}",
                cluster.nodes()
            );
            anyhow::Ok(cluster)
        };
        let started = self
            .shared
            .get_or_init(|| start.map(|result| result.map_err(|error| format!("{error:#}"))))
            .await;
        started
            .clone()
            .map_err(|error| anyhow!("the shared cluster did not start: {error}"))
    }
}
