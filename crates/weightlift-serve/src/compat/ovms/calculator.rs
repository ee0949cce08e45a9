//! The kinds of node in a graph that are served, which MediaPipe calls calculators.

use weightlift::{Error, ErrorCode, Result};

use super::options::{self, OptionValues, Schema};
use super::pbtxt::Field;
use crate::config::Document;
use crate::engines::Task;

pub(super) struct Calculator {
    pub(super) name: &'static str,
    /// The name of the protobuf message that holds its options.
    pub(super) options: &'static str,
    pub(super) task: Task,
    schema: Schema,
    /// In OVMS's earlier graphs, the tag of the side packet by which a session node gives this node its model.
    pub(super) session_tag: Option<&'static str>,
}

pub(super) const LLM: Calculator = Calculator {
    name: "HttpLLMCalculator",
    options: "LLMCalculatorOptions",
    task: Task::Generation,
    schema: options::LLM,
    session_tag: None,
};
pub(super) const EMBEDDINGS: Calculator = Calculator {
    name: "EmbeddingsCalculatorOV",
    options: "EmbeddingsCalculatorOVOptions",
    task: Task::Embedding,
    schema: options::EMBEDDINGS,
    session_tag: None,
};
pub(super) const RERANK: Calculator = Calculator {
    name: "RerankCalculatorOV",
    options: "RerankCalculatorOVOptions",
    task: Task::Reranking,
    schema: options::RERANK,
    session_tag: None,
};
const SESSION_EMBEDDINGS: Calculator = Calculator {
    name: "EmbeddingsCalculator",
    options: "EmbeddingsCalculatorOptions",
    task: Task::Embedding,
    schema: options::SESSION_EMBEDDINGS,
    session_tag: Some("EMBEDDINGS_SESSION"),
};
const SESSION_RERANK: Calculator = Calculator {
    name: "RerankCalculator",
    options: "RerankCalculatorOptions",
    task: Task::Reranking,
    schema: options::SESSION_RERANK,
    session_tag: Some("RERANK_SESSION"),
};
const SERVED: [&Calculator; 5] = [&LLM, &EMBEDDINGS, &RERANK, &SESSION_EMBEDDINGS, &SESSION_RERANK];
/// A node that only hands one of the config's classic models to another node.
const SESSION: &str = "OpenVINOModelServerSessionCalculator";

/// A graph of one node that does the work, and of any session nodes that give it its models.
pub(super) struct Graph<'a> {
    document: Document<'a>,
    pub(super) calculator: &'static Calculator,
    node: &'a Field,
    sessions: Vec<&'a Field>,
}

fn named<'a>(fields: &'a [Field], names: &'a [&str]) -> impl Iterator<Item = &'a Field> {
    fields.iter().filter(|field| names.contains(&field.name.as_str()))
}

fn calculator_of(node: &Field) -> &str {
    named(node.fields(), &["calculator"]).next().and_then(Field::scalar).unwrap_or("no calculator")
}

/// The field of a node that holds the protobuf message `name`.
fn options_of<'a>(node: &'a Field, name: &str) -> Option<&'a Field> {
    let is_own = |field: &&Field| field.name.trim_end_matches(']').trim_end_matches(".ext").ends_with(name);
    named(node.fields(), &["node_options", "options"]).flat_map(Field::fields).find(is_own)
}

/// A node's side packets in one direction, each as its tag and its name.
fn side_packets<'a>(node: &'a Field, direction: &'a [&str]) -> impl Iterator<Item = (&'a str, &'a str)> {
    named(node.fields(), direction).filter_map(|field| field.scalar()?.split_once(':'))
}

impl<'a> Graph<'a> {
    /// Refuses a graph of any other form.
    pub(super) fn new(document: Document<'a>, fields: &'a [Field]) -> Result<Self> {
        let all = || named(fields, &["node"]);
        if all().next().is_none() {
            return Err(document.error(0, "the graph has no `node`", "copy the graph that came with the model"));
        }
        let (sessions, nodes): (Vec<_>, Vec<_>) = all().partition(|it| calculator_of(it).eq_ignore_ascii_case(SESSION));
        if let [node] = nodes[..]
            && let Some(calculator) = SERVED.into_iter().find(|it| calculator_of(node).eq_ignore_ascii_case(it.name))
        {
            return Ok(Self { document, calculator, node, sessions });
        }
        let names: Vec<_> = all().take(5).map(calculator_of).collect();
        let message = format!("{} runs {}", document.name, names.join(" and "));
        let hint = "weightlift serves only graphs for text generation, embeddings and reranking; keep this one on OVMS";
        Err(Error::new(ErrorCode::Unsupported, message, hint))
    }

    /// The checked options of the node that does the work.
    pub(super) fn options(&self) -> Result<OptionValues> {
        let Calculator { options: name, schema, session_tag, .. } = self.calculator;
        match options_of(self.node, name) {
            Some(message) => options::read(self.document, message, schema),
            None if session_tag.is_some() => Ok(OptionValues::new()),
            None => {
                let hint =
                    format!("add node_options {{ [type.googleapis.com/mediapipe.{name}] {{ models_path: \"./\" }} }}");
                Err(self.document.error(self.node.name_offset, format!("the node has no {name}"), hint))
            }
        }
    }

    /// The options of the session node whose model arrives under `tag`.
    pub(super) fn session(&self, tag: &str) -> Result<OptionValues> {
        let packet = side_packets(self.node, &["input_side_packet"]).find(|(own, _)| *own == tag).map(|(_, name)| name);
        let sends_it = |node: &&&Field| side_packets(node, &["output_side_packet"]).any(|(_, it)| Some(it) == packet);
        match self.sessions.iter().find(sends_it).and_then(|node| options_of(node, &format!("{SESSION}Options"))) {
            Some(message) => options::read(self.document, message, options::SESSION),
            None => {
                let message = format!("no {SESSION} with a `servable_name` gives this node its {tag}");
                let hint = "copy the graph that came with the model, or export the model again";
                Err(self.document.error(self.node.name_offset, message, hint))
            }
        }
    }
}
