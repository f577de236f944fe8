//! The background task that asks the web service of one rule about the pods that wait for the rule.
//!
//! The service answers a call at once, or names a task of its own that is then polled. A pod passes only if the
//! service says so. After an error or a refusal, the service is asked again.

mod client;
mod parameters;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use client::Reply;
use drover_core::{
    conditions::stored_time,
    text::{error_chain, shorten},
};
use drover_runtime::{Task, TaskContext, with_timeout};
use jiff::Timestamp;
use kube::{Client, api::GetParams, core::Request};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    api::WebhookTask,
    model::rules::webhook::{Poll, Webhook},
};

const RETRY_DELAY: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(35);
const MOST_PODS_IN_A_CALL: usize = 500;
/// The service's message is stored for each waiting pod, and the status must stay small.
const MOST_MESSAGE_BYTES: usize = 200;

/// One operation of one pod, about which the service is asked.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Question {
    pub(super) pod: String,
    pub(super) uid: String,
    /// The timestamp of the operation's request.
    pub(super) stamp: String,
}

#[derive(Clone, PartialEq)]
pub(super) enum Answer {
    Approved,
    /// The service has said no, with this message.
    Refused(String),
    /// There is no answer yet, for this reason.
    Pending(String),
}

#[derive(Clone, PartialEq)]
pub(super) struct Input {
    pub(super) webhook: Arc<Webhook>,
    pub(super) rule_name: String,
    pub(super) stage: &'static str,
    pub(super) questions: BTreeSet<Question>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Output {
    pub(super) answers: BTreeMap<Question, Answer>,
    pub(super) tasks: Vec<WebhookTask>,
}

pub(super) struct Caller(pub(super) Client);

impl Task for Caller {
    /// The generation of the PodTransitionRule, and the position of the rule. So no answer outlives an edit.
    type Id = (Option<i64>, usize);
    type Input = Input;
    type Output = Output;

    async fn run(&self, context: &TaskContext<Self>) {
        let mut state = State::default();
        loop {
            let input = context.input();
            state.retain(&input.questions);
            let due = state.due_questions(&input);
            if !due.is_empty() {
                let reply = self.call(context.object().namespace(), &input, &due).await;
                state.record_call(due, reply, input.webhook.poll.as_ref());
            }
            if let Some(poll) = &input.webhook.poll {
                state.poll_next(poll).await;
            }
            context.report(state.output());
            match state.next_time(&input) {
                Some(time) => drop(tokio::time::timeout_at(time, context.input_changed()).await),
                None => context.input_changed().await,
            }
        }
    }
}

impl Caller {
    async fn call(
        &self,
        namespace: &str,
        input: &Input,
        questions: &[Question],
    ) -> Result<Reply, String> {
        let (webhook, mut resources) = (&input.webhook, Vec::new());
        for Question { pod: name, .. } in questions {
            let pod = if parameters::need_pod(&webhook.parameters) {
                self.read_pod(namespace, name).await?
            } else {
                Value::Null
            };
            let parameters = parameters::of(&webhook.parameters, &pod);
            resources.push(json!({"apiVersion": "core/v1", "kind": "Pod", "name": name, "parameters": parameters}));
        }
        let trace_id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes());
        let body = json!({"traceId": trace_id.into_uuid().to_string(), "ruleName": input.rule_name, "stage": input.stage, "resources": resources});
        client::call(&webhook.endpoint, &body).await
    }

    /// The cache has only some fields of a pod, and a parameter may name any.
    async fn read_pod(&self, namespace: &str, name: &str) -> Result<Value, String> {
        let read = async {
            let request = Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
                .get(name, &GetParams::default());
            self.0
                .request(request.map_err(kube::Error::BuildRequest)?)
                .await
        };
        let pod = with_timeout(READ_TIMEOUT, read).await;
        pod.map_err(|error| format!("cannot read pod {name}: {}", error_chain(&error)))
    }
}

/// A task of the service that is being polled.
struct RemoteTask {
    id: String,
    questions: Vec<Question>,
    begun: Timestamp,
    next_poll: Instant,
    deadline: Instant,
}

#[derive(Default)]
struct State {
    answers: BTreeMap<Question, Answer>,
    /// When each question that is neither approved nor in a task may be asked again.
    retry_at: BTreeMap<Question, Instant>,
    tasks: Vec<RemoteTask>,
}

impl State {
    fn retain(&mut self, questions: &BTreeSet<Question>) {
        self.answers
            .retain(|question, _| questions.contains(question));
        self.retry_at
            .retain(|question, _| questions.contains(question));
        self.tasks.retain_mut(|task| {
            task.questions
                .retain(|question| questions.contains(question));
            !task.questions.is_empty()
        });
    }

    /// When `question` is asked next. Returns `None` if it is approved, or is in a task.
    fn time_of(&self, question: &Question, now: Instant) -> Option<Instant> {
        let is_new = !self.answers.contains_key(question);
        self.retry_at
            .get(question)
            .copied()
            .or(is_new.then_some(now))
    }

    fn due_questions(&self, input: &Input) -> Vec<Question> {
        let now = Instant::now();
        let mut due = Vec::from_iter(
            input
                .questions
                .iter()
                .filter_map(|it| Some((self.time_of(it, now)?, it))),
        );
        due.retain(|(time, _)| *time <= now);
        due.sort();
        due.into_iter()
            .take(MOST_PODS_IN_A_CALL)
            .map(|(_, question)| question.clone())
            .collect()
    }

    fn next_time(&self, input: &Input) -> Option<Instant> {
        let now = Instant::now();
        let calls = input
            .questions
            .iter()
            .filter_map(|question| self.time_of(question, now));
        calls
            .chain(self.tasks.iter().map(|task| task.next_poll))
            .min()
    }

    /// Approves the `questions` that `reply` names, or all of them, and returns the others.
    fn approve(
        &mut self,
        mut questions: Vec<Question>,
        reply: &Reply,
        is_for_all: bool,
    ) -> Vec<Question> {
        let names = BTreeSet::from_iter(reply.finished_names.iter().flatten());
        for question in questions.extract_if(.., |it| is_for_all || names.contains(&it.pod)) {
            self.answers.insert(question, Answer::Approved);
        }
        questions
    }

    fn answer(&mut self, questions: &[Question], answer: &Answer) {
        self.answers
            .extend(questions.iter().map(|it| (it.clone(), answer.clone())));
    }

    fn ask_again_later(&mut self, questions: Vec<Question>, answer: &Answer) {
        self.answer(&questions, answer);
        let time = Instant::now() + RETRY_DELAY;
        self.retry_at
            .extend(questions.into_iter().map(|question| (question, time)));
    }

    fn record_call(
        &mut self,
        questions: Vec<Question>,
        reply: Result<Reply, String>,
        poll: Option<&Poll>,
    ) {
        self.retry_at
            .retain(|question, _| !questions.contains(question));
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                return self.ask_again_later(
                    questions,
                    &pending("the call of its webhook has failed", &error),
                );
            }
        };
        let id = if reply.task_id.is_empty() {
            &reply.trace_id
        } else {
            &reply.task_id
        };
        match (reply.success, reply.poll || reply.is_async, poll) {
            (true, false, _) => drop(self.approve(questions, &reply, true)),
            (false, ..) => {
                let rest = self.approve(questions, &reply, false);
                self.ask_again_later(rest, &refused(&reply));
            }
            (true, true, Some(poll)) if !id.is_empty() => {
                let (questions, now) = (self.approve(questions, &reply, false), Instant::now());
                self.answer(
                    &questions,
                    &pending("its webhook is being polled", &reply.message),
                );
                self.tasks.push(RemoteTask {
                    id: id.clone(),
                    questions,
                    begun: Timestamp::now(),
                    next_poll: now + poll.interval,
                    deadline: now + poll.timeout,
                });
            }
            (true, true, _) => {
                let why =
                    "its webhook asks to be polled, which needs clientConfig.poll and a taskId";
                self.ask_again_later(questions, &pending(why, ""));
            }
        }
    }

    /// Polls the task that has been due for longest.
    async fn poll_next(&mut self, poll: &Poll) {
        self.tasks
            .sort_by_key(|task| std::cmp::Reverse(task.next_poll));
        let Some(mut task) = self.tasks.pop_if(|task| task.next_poll <= Instant::now()) else {
            return;
        };
        let answer = match client::poll(poll, &task.id).await {
            Ok(reply) => {
                task.questions =
                    self.approve(task.questions, &reply, reply.success && reply.finished);
                if reply.stop {
                    return self.ask_again_later(task.questions, &refused(&reply));
                }
                pending("its webhook is being polled", &reply.message)
            }
            Err(error) => pending("a poll of its webhook has failed", &error),
        };
        if Instant::now() >= task.deadline {
            self.ask_again_later(
                task.questions,
                &pending("the polling of its webhook has timed out", ""),
            );
        } else if !task.questions.is_empty() {
            self.answer(&task.questions, &answer);
            task.next_poll = Instant::now() + poll.interval;
            self.tasks.push(task);
        }
    }

    fn output(&self) -> Output {
        let status = |task: &RemoteTask| WebhookTask {
            task_id: shorten(&task.id, MOST_MESSAGE_BYTES),
            processing: task.questions.iter().map(|it| it.pod.clone()).collect(),
            begin_time: Some(stored_time(task.begun)),
            ..WebhookTask::default()
        };
        let mut tasks = Vec::from_iter(self.tasks.iter().map(status));
        tasks.sort_by(|a, b| a.processing.cmp(&b.processing));
        Output {
            answers: self.answers.clone(),
            tasks,
        }
    }
}

fn with_detail(what: &str, detail: &str) -> String {
    match detail {
        "" => what.to_owned(),
        _ => format!("{what}: {}", shorten(detail, MOST_MESSAGE_BYTES)),
    }
}

fn pending(why: &str, detail: &str) -> Answer {
    Answer::Pending(with_detail(why, detail))
}

fn refused(reply: &Reply) -> Answer {
    Answer::Refused(with_detail(
        "its webhook has refused the pod",
        &reply.message,
    ))
}
