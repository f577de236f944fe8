//! Prometheus metrics, under controller-runtime's names so that its dashboards work.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Result, TextEncoder,
    core::Collector,
    exponential_buckets,
    proto::{MetricFamily, MetricType},
};

use crate::Error;

/// The metrics that a process serves. Unlike Prometheus' registry, it can describe a metric that has no
/// series yet.
#[derive(Clone, Default)]
pub struct Registry {
    collectors: prometheus::Registry,
    descriptions: Arc<Mutex<Vec<MetricDescription>>>,
}

/// What the reference says about a metric.
#[derive(Clone, Debug, PartialEq)]
pub struct MetricDescription {
    /// The metric's name.
    pub name: String,
    /// Whether it is a counter, a gauge or a histogram.
    pub type_: MetricType,
    /// The names of its labels.
    pub labels: Vec<String>,
    /// Its help text.
    pub help: String,
}

impl Registry {
    /// Registers `collector`, and returns it.
    pub fn add<C: Collector + Clone + 'static>(&self, collector: C) -> Result<C> {
        self.collectors.register(Box::new(collector.clone()))?;
        let described = collector.desc().into_iter().zip(collector.collect());
        self.descriptions
            .lock()
            .extend(described.map(|(desc, family)| MetricDescription {
                name: desc.fq_name.clone(),
                type_: family.get_field_type(),
                labels: desc.variable_labels.clone(),
                help: desc.help.clone(),
            }));
        Ok(collector)
    }

    /// Describes the metrics that were [added](Self::add).
    pub fn descriptions(&self) -> Vec<MetricDescription> {
        self.descriptions.lock().clone()
    }

    /// Returns the current value of each series.
    pub fn gather(&self) -> Vec<MetricFamily> {
        self.collectors.gather()
    }
}

/// The metrics of one process.
#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) registry: Registry,
    pub(crate) requests: IntCounterVec,
    pub(crate) leader: IntGaugeVec,
    pub(crate) pending_events: IntGauge,
    reconciles: IntCounterVec,
    errors: IntCounterVec,
    panics: IntCounterVec,
    reconcile_time: HistogramVec,
    active_workers: IntGaugeVec,
    max_workers: IntGaugeVec,
    depth: IntGaugeVec,
    adds: IntCounterVec,
    retries: IntCounterVec,
    queue_duration: HistogramVec,
}

/// The series of one controller.
#[derive(Clone)]
pub(crate) struct ControllerMetrics {
    pub(crate) succeeded: IntCounter,
    pub(crate) requeued: IntCounter,
    pub(crate) requeued_after: IntCounter,
    failed: [IntCounter; 3],
    pub(crate) panics: IntCounter,
    pub(crate) reconcile_time: Histogram,
    pub(crate) active_workers: IntGauge,
    pub(crate) max_workers: IntGauge,
    pub(crate) depth: IntGauge,
    pub(crate) adds: IntCounter,
    pub(crate) queue_duration: Histogram,
}

impl Metrics {
    pub(crate) fn new() -> std::result::Result<Self, Error> {
        Self::register().map_err(|error| Error::Internal(error.to_string()))
    }

    fn register() -> Result<Self> {
        const CONTROLLER: &[&str] = &["controller"];
        const QUEUE: &[&str] = &["name", "controller"];
        let registry = Registry::default();
        #[cfg(target_os = "linux")]
        registry.collectors.register(Box::new(
            prometheus::process_collector::ProcessCollector::for_self(),
        ))?;
        let counter =
            |name, help, labels| registry.add(IntCounterVec::new(Opts::new(name, help), labels)?);
        let gauge =
            |name, help, labels| registry.add(IntGaugeVec::new(Opts::new(name, help), labels)?);
        let seconds = |name, help, labels| {
            let opts = HistogramOpts::new(name, help).buckets(exponential_buckets(0.001, 2.0, 16)?);
            registry.add(HistogramVec::new(opts, labels)?)
        };
        Ok(Self {
            requests: counter(
                "rest_client_requests_total",
                "Requests to the API server, by HTTP status code and method",
                &["code", "method", "host"],
            )?,
            leader: gauge(
                "leader_election_master_status",
                "1 while this replica holds the Lease",
                &["name"],
            )?,
            pending_events: registry.add(IntGauge::new(
                "drover_pending_events",
                "Kubernetes events that wait to be published",
            )?)?,
            reconciles: counter(
                "controller_runtime_reconcile_total",
                "Reconciles, by result: success, error, requeue or requeue_after",
                &["controller", "result"],
            )?,
            errors: counter(
                "controller_runtime_reconcile_errors_total",
                "Reconciles that failed",
                CONTROLLER,
            )?,
            panics: counter(
                "controller_runtime_reconcile_panics_total",
                "Reconciles that panicked",
                CONTROLLER,
            )?,
            reconcile_time: seconds(
                "controller_runtime_reconcile_time_seconds",
                "Length of a reconcile",
                CONTROLLER,
            )?,
            active_workers: gauge(
                "controller_runtime_active_workers",
                "Reconciles running now",
                CONTROLLER,
            )?,
            max_workers: gauge(
                "controller_runtime_max_concurrent_reconciles",
                "Limit on running reconciles",
                CONTROLLER,
            )?,
            depth: gauge(
                "workqueue_depth",
                "Objects that have changed and wait for a reconcile",
                QUEUE,
            )?,
            adds: counter("workqueue_adds_total", "Objects queued by a change", QUEUE)?,
            retries: counter(
                "workqueue_retries_total",
                "Objects queued by a failure",
                QUEUE,
            )?,
            queue_duration: seconds(
                "workqueue_queue_duration_seconds",
                "Time from a change to its reconcile",
                QUEUE,
            )?,
            registry,
        })
    }

    pub(crate) fn controller(&self, name: &str) -> ControllerMetrics {
        let result = |result| self.reconciles.with_label_values(&[name, result]);
        let (controller, queue) = (&[name], &[name, name]);
        ControllerMetrics {
            succeeded: result("success"),
            requeued: result("requeue"),
            requeued_after: result("requeue_after"),
            failed: [
                result("error"),
                self.errors.with_label_values(controller),
                self.retries.with_label_values(queue),
            ],
            panics: self.panics.with_label_values(controller),
            reconcile_time: self.reconcile_time.with_label_values(controller),
            active_workers: self.active_workers.with_label_values(controller),
            max_workers: self.max_workers.with_label_values(controller),
            depth: self.depth.with_label_values(queue),
            adds: self.adds.with_label_values(queue),
            queue_duration: self.queue_duration.with_label_values(queue),
        }
    }

    pub(crate) fn render(&self) -> Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

impl ControllerMetrics {
    pub(crate) fn count_failure(&self) {
        self.failed.iter().for_each(IntCounter::inc);
    }
}
