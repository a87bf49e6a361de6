//! Lets a model call a tool: `cargo run --release --example tools -- MODEL.gguf`.

use redlite::{Conversation, Llm, Message, Role, Tool};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let llm = Llm::open(std::env::args().nth(1).ok_or("give a model's file")?)?;
    let mut conversation = Conversation::new(vec![Message::new(Role::User, "Is it raining in Oslo?")]);
    conversation.tools.push(Tool {
        name: "weather".into(),
        description: Some("The weather in a city now".into()),
        parameters: json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}),
        strict: true,
    });
    loop {
        let message = llm.submit(&llm.request(conversation.clone()))?.wait()?.message;
        if message.calls.is_empty() {
            println!("{}", message.content);
            break;
        }
        conversation.messages.push(message.clone());
        for call in message.calls {
            let result = match call.name.as_str() {
                "weather" => json!({"city": call.arguments.get("city"), "raining": true}),
                _ => json!({"error": "no such tool"}),
            };
            conversation.messages.push(Message::tool_result(Some(call.id), result.to_string()));
        }
    }
    Ok(())
}
