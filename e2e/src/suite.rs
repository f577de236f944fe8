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
    sync::Arc,
};

use anyhow::{Result, anyhow, bail};
use drover_cluster::{Cluster, Nodes, Provider};
use futures::{FutureExt, future::LocalBoxFuture};
use libtest_mimic::{Arguments, Completion, Trial};
use tokio::sync::OnceCell;

use crate::{TestEnv, binaries, manifests};

/// The variable that chooses the shared cluster: `local`, `simulated`, `kind` or `existing:FILE`.
const PROVIDER: &str = "DROVER_E2E_PROVIDER";
/// With this variable set, only the portable tests are run, which are those that work on any
/// cluster.
pub const PORTABLE_ONLY_VARIABLE: &str = "DROVER_E2E_PORTABLE_ONLY";

/// With this variable set, controllers are installed from their charts.
pub const CHARTS_VARIABLE: &str = "DROVER_E2E_CHARTS";

/// This variable names a file that gets the first lines of each failure.
pub const FAILURES_VARIABLE: &str = "DROVER_E2E_FAILURES";

/// The variable and the value that make the suite use `provider`.
pub fn provider_variable(provider: &Provider) -> (&'static str, String) {
    let value = match provider {
        Provider::Local => "local".into(),
        Provider::Simulated => "simulated".into(),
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
        ("kind", _) => Provider::Kind,
        _ => bail!("{PROVIDER} must be local, simulated, kind or existing:FILE"),
    })
}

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
        binaries,
        shared: OnceCell::new(),
    });

    let is_wanted = |case: &Case| {
        matches!(case.needs, Needs::Namespace | Needs::Kubelet)
            || env::var_os(PORTABLE_ONLY_VARIABLE).is_none()
    };
    let trial = |case: Case| {
        let (suite, runtime) = (suite.clone(), runtime.handle().clone());
        Trial::ignorable_test(case.name.clone(), move || {
            let result = runtime
                .block_on(suite.run(&case))
                .map_err(|error| format!("{error:#}"));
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
    let Some(path) = env::var_os(FAILURES_VARIABLE) else {
        return Ok(());
    };
    let head: String = error
        .lines()
        .take(12)
        .map(|line| format!("  {line:.600}\n"))
        .collect();
    File::options()
        .append(true)
        .open(path)?
        .write_all(format!("\n{test}\n{head}").as_bytes())
}

impl Suite {
    async fn run(&self, case: &Case) -> Result<Completion> {
        let cluster = match case.needs {
            Needs::OwnControlPlane => Arc::new(Cluster::start(&Provider::Simulated).await?),
            Needs::OwnNode if self.provider == Provider::Local => {
                Arc::new(Cluster::start(&Provider::Local).await?)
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
        let env = TestEnv {
            uses_charts: env::var_os(CHARTS_VARIABLE).is_some(),
            ..TestEnv::create(cluster, self.binaries.clone()).await?
        };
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
        result
            .unwrap_or_else(panicked)
            .map_err(|error| anyhow!("{error:#}{}", env.controller_logs()))?;
        removal.map(|()| Completion::Completed)
    }

    async fn shared(&self) -> Result<Arc<Cluster>> {
        let start = async {
            let cluster = Cluster::start(&self.provider).await?;
            eprintln!("The shared cluster is up, with {}", cluster.nodes());
            manifests::install_all_crds(&cluster.client()).await?;
            anyhow::Ok(Arc::new(cluster))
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
