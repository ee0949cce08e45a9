//! `weightlift chat`.

use std::io::{self, IsTerminal, Read, Write};

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};
use weightlift::ErrorCode;
use weightlift::internal::Size;

use super::answer::{Answer, AnswerStream};
use super::client::{Client, ConnectArgs, model_route};
use super::progress::{self, Visibility};
use super::terminal::{Input, Terminal};
use super::{Exit, Failure, Result, print};
use crate::output;

/// The most that is read of a pipe, which is what a manager takes by default.
const MAX_PROMPT_BYTES: u64 = 32 << 20;

#[derive(Args)]
pub(crate) struct ChatArgs {
    /// The model, or one of its aliases or adapters
    name: String,
    /// The prompt, to which piped text is added; with neither, a conversation begins
    prompt: Vec<String>,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens in an answer [default: the engine's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// The temperature for sampling; 0 takes the likeliest token [default: the engine's]
    #[arg(long, value_name = "T", value_parser = parse_temperature)]
    temperature: Option<f64>,
    #[command(flatten)]
    connect: ConnectArgs,
}

fn parse_temperature(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0).ok_or("write a number, 0 or more")
}

pub(super) async fn run(args: &ChatArgs, json: bool) -> Result<(), Exit> {
    let client = Client::new(&args.connect)?;
    // This finds a wrong address, key or name before the user has typed anything, and does not start the model.
    let card: Value = client.promptly(client.call(Method::GET, &model_route("/v1/models", &args.name)?)).await?;
    if card["id"] != *args.name {
        return Err(client.not_a_manager("it does not describe the model").into());
    }
    let chat = Chat { client, args, json };
    if args.prompt.is_empty() && io::stdin().is_terminal() {
        return chat.converse().await;
    }
    chat.ask(&[message("user", &whole_prompt(&args.prompt)?)]).await.map(drop)
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The words, and then what is piped in.
fn whole_prompt(words: &[String]) -> Result<String> {
    let invalid = |message: &str, hint| Failure::new(ErrorCode::InvalidArgument, message, hint);
    let mut piped = Vec::new();
    if !io::stdin().is_terminal() {
        let read = io::stdin().take(MAX_PROMPT_BYTES + 1).read_to_end(&mut piped);
        read.map_err(|error| invalid(&format!("cannot read standard input: {error}"), "pipe text in"))?;
    }
    if piped.len() as u64 > MAX_PROMPT_BYTES {
        return Err(invalid(&format!("standard input has over {}", Size(MAX_PROMPT_BYTES)), "shorten the prompt"));
    }
    let piped = String::from_utf8(piped).map_err(|_| invalid("standard input is not UTF-8", "pipe text in"))?;
    let words = words.join(" ");
    let parts: Vec<_> = [&words, piped.trim_end()].into_iter().filter(|part| !part.trim().is_empty()).collect();
    if parts.is_empty() {
        return Err(invalid("the prompt is empty", "give it after the name or in a pipe, or run this at a terminal"));
    }
    Ok(parts.join("\n\n"))
}

struct Chat<'a> {
    client: Client,
    args: &'a ChatArgs,
    json: bool,
}

impl Chat<'_> {
    /// A turn that fails or is interrupted is left out of the history, and the conversation goes on.
    async fn converse(&self) -> Result<(), Exit> {
        let terminal = Terminal::open()?;
        let mut history = Vec::new();
        loop {
            match terminal.read().await? {
                Input::End => return Ok(()),
                Input::Clear => history.clear(),
                Input::Message(text) => {
                    history.push(message("user", &text));
                    let outcome = terminal.until_interrupted(self.ask(&history)).await;
                    match outcome {
                        Some(Ok(answer)) => history.push(message("assistant", &answer.content)),
                        Some(Err(Exit::Failed(failure))) => {
                            failure.report(self.json);
                            history.pop();
                        }
                        Some(Err(exit)) => return Err(exit),
                        None => drop(history.pop()),
                    }
                }
            }
        }
    }

    /// Prints the answer as it comes, or with `--json` when it is whole.
    async fn ask(&self, history: &[Value]) -> Result<Answer, Exit> {
        let ChatArgs { name, system, max_tokens, temperature, .. } = self.args;
        let messages = system.iter().map(|text| message("system", text)).chain(history.iter().cloned());
        let mut request = json!({"model": name, "messages": messages.collect::<Value>(), "stream": true});
        let usage = self.json.then(|| json!({"include_usage": true}));
        let settings = [("max_tokens", json!(max_tokens)), ("temperature", json!(temperature))];
        for (field, value) in settings.into_iter().chain([("stream_options", json!(usage))]) {
            if !value.is_null() {
                request[field] = value;
            }
        }
        let opened = AnswerStream::open(&self.client, &request);
        let is_watched = |model: &super::view::Model| model.serves(name) && model.state != "ready";
        let mut stream = progress::during(&self.client, Visibility::AtTerminal, is_watched, opened).await?;
        let mut printer = AnswerPrinter::default();
        while let Some(delta) = stream.next().await? {
            if !self.json {
                printer.reasoning(&delta.reasoning);
                printer.content(&delta.content)?;
            }
        }
        drop(printer);
        if self.json {
            print(&output::to_json_line(&stream.answer))?;
        } else if stream.answer.finish_reason.as_deref() == Some("length") {
            output::note("warning: the answer was cut off by --max-tokens, or by a limit of the engine or the model");
        }
        Ok(stream.answer)
    }
}

/// Prints an answer on standard output, and the reasoning before it on standard error. Dropping it ends their lines.
#[derive(Default)]
struct AnswerPrinter {
    is_reasoning_line_open: bool,
    is_content_line_open: bool,
}

impl AnswerPrinter {
    fn reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.is_reasoning_line_open = !text.ends_with('\n');
            let _ = io::stderr().write_all(output::printable_text(text).as_bytes());
        }
    }

    fn content(&mut self, text: &str) -> Result<(), Exit> {
        if text.is_empty() {
            return Ok(());
        }
        self.end_reasoning();
        self.is_content_line_open = !text.ends_with('\n');
        print(&output::printable_text(text))
    }

    fn end_reasoning(&mut self) {
        if std::mem::take(&mut self.is_reasoning_line_open) {
            output::note("");
        }
    }
}

impl Drop for AnswerPrinter {
    fn drop(&mut self) {
        self.end_reasoning();
        if self.is_content_line_open {
            let _ = output::print("\n");
        }
    }
}
