//! What each flag of `llama-server` and `llama-cli` means here.

use Meaning::{Lacking, Needless, Renamed};

/// What becomes of a flag.
#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    /// It is this option of ours, with the same value.
    Renamed(&'static str),
    /// It is this option of ours, with this value.
    Sets(&'static str, &'static str),
    /// It changes no answer, and this is why it is passed over.
    Needless(&'static str),
    /// To pass it over would change answers or who gets them. This is what to do instead.
    Lacking(&'static str),
    /// It asks for what happens anyway.
    Default,
    Model,
    /// A file in the repository that is the model.
    ModelFile,
    Prompt,
    /// The type of keys or of values.
    CacheType,
}

/// Flags that mean the same.
pub struct Flags {
    /// Separated by spaces. `=` follows one that takes a value, and `?` one that may take on, off or auto.
    names: &'static str,
    usual: Meaning,
    /// Values, separated by spaces, with another meaning. A last `*` matches any ending.
    special: &'static [(&'static str, Meaning)],
}

/// Whether a flag takes a value.
#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    Value,
    Switch,
}

impl Flags {
    /// The entry of a flag.
    pub fn find(flag: &str) -> Option<(&'static Self, Takes)> {
        let takes = |name: &str| match name.strip_prefix(flag)? {
            "" => Some(Takes::Nothing),
            "=" => Some(Takes::Value),
            "?" => Some(Takes::Switch),
            _ => None,
        };
        TABLE.iter().find_map(|flags| Some((flags, flags.names.split_whitespace().find_map(takes)?)))
    }

    pub fn meaning(&self, value: &str) -> Meaning {
        let is_this = |word: &str| match (word.strip_suffix('*'), word.parse::<f64>()) {
            (Some(start), _) => value.starts_with(start),
            (_, Ok(number)) => value.parse() == Ok(number),
            _ => word.eq_ignore_ascii_case(value),
        };
        let special = self.special.iter().find(|(words, _)| words.split(' ').any(is_this));
        special.map_or(self.usual, |&(_, meaning)| meaning)
    }
}

const fn flags(names: &'static str, usual: Meaning) -> Flags {
    Flags { names, usual, special: &[] }
}

const CPU: Meaning = Meaning::Sets("--backend", "cpu");
const NO_REASONING: Meaning = Meaning::Sets("--reasoning", "off");
const PLACED: Meaning = Needless("weights and experts are placed to fit --memory and --vram");
const SAMPLER: Meaning = Lacking("this sampler is not supported; leave it out");
const DRAFTS: Meaning = Needless("drafts come from the prompt or from an --mtp head, whenever they pay");
const SERVED: Meaning = Needless("the page, /metrics and /status are always served");

#[rustfmt::skip]
const TABLE: &[Flags] = &[
    flags("-m= --model= -hf= -hfr= --hf-repo= -mu= --model-url=", Meaning::Model),
    flags("-hff= --hf-file=", Meaning::ModelFile),
    flags("-p= --prompt=", Meaning::Prompt),
    Flags { special: &[("0", Meaning::Default)], ..flags("-c= --ctx-size=", Renamed("--context")) },
    Flags { special: &[("-1 0", Meaning::Default)], ..flags("-t=", Renamed("--threads")) },
    Flags { special: &[("-1", Meaning::Default)], ..flags("--threads=", Renamed("--threads")) },
    Flags { special: &[("-1", Meaning::Default)], ..flags("-np= --parallel=", Renamed("--parallel")) },
    Flags { special: &[("-1 -2", Meaning::Default)], ..flags("-n= --predict= --n-predict=", Renamed("--max-tokens")) },
    Flags { special: &[("-1 4294967295", Meaning::Default)], ..flags("-s= --seed=", Renamed("--seed")) },
    Flags { special: &[("-1", Meaning::Sets("--top-k", "0"))], ..flags("--top-k=", Renamed("--top-k")) },
    Flags { special: &[("-1", Meaning::Default)], ..flags("--sleep-idle-seconds=", Renamed("--idle-unload")) },
    flags("-a=", Renamed("--alias")),
    flags("-r= --reverse-prompt=", Renamed("--stop")),
    flags("-sys= --system-prompt=", Renamed("--system")),
    flags("-j= -jf= --json-schema-file=", Renamed("--json-schema")),
    flags("-ctk= -ctv= --cache-type-k= --cache-type-v=", Meaning::CacheType),
    Flags {
        special: &[
            ("auto default", Meaning::Default),
            ("true 1 enabled", Meaning::Sets("--reasoning", "on")),
            ("false 0 disabled", NO_REASONING),
        ],
        ..flags("-rea= --reasoning= --reasoning-effort=", Renamed("--reasoning"))
    },
    Flags {
        special: &[("-1", Meaning::Default), ("0", NO_REASONING)],
        ..flags("--reasoning-budget=", Lacking("reasoning has no budget; write --reasoning low, or --reasoning off"))
    },
    Flags {
        special: &[("auto deepseek", Meaning::Default)],
        ..flags("--reasoning-format=", Lacking("reasoning is returned apart; leave it out, or send reasoning_format in requests"))
    },
    Flags {
        special: &[
            ("none", Meaning::Sets("--speculate", "off")),
            ("draft-mtp", Meaning::Sets("--speculate", "mtp")),
            ("ngram-*", Meaning::Sets("--speculate", "lookup")),
        ],
        ..flags("--spec-type=", DRAFTS)
    },

    Flags { special: &[("0", CPU)], ..flags("-ngl= --gpu-layers= --n-gpu-layers=", PLACED) },
    Flags {
        special: &[("none", CPU), ("CUDA0 Vulkan0 MTL0 Metal", PLACED)],
        ..flags("-dev= --device=", Lacking("one GPU is used; choose it with --backend and CUDA_VISIBLE_DEVICES"))
    },
    flags(
        "-ot= --override-tensor= -cmoe --cpu-moe -ncmoe= --n-cpu-moe= -ncffn= --n-cpu-ffn= --moe-cache-mib= \
         --moe-cache-cpu-share= -fit? --fit? -fitt= --fit-target= -fitc= --fit-ctx= -kvo --kv-offload -nkvo \
         --no-kv-offload --op-offload --no-op-offload --no-host",
        PLACED,
    ),
    flags("-sm= --split-mode= -ts= --tensor-split= -mg= --main-gpu=", Needless("only the first GPU is used")),
    flags("-fa? --flash-attn?", Needless("attention is always fused")),
    flags("--jinja", Needless("the model's Jinja template is always used")),
    flags("-b= --batch-size= -ub= --ubatch-size=", Needless("the plan takes the longest step that is worth its memory")),
    flags("-cb --cont-batching -nocb --no-cont-batching", Needless("requests share steps, up to --parallel")),
    flags(
        "--mmap --no-mmap --mlock -dio --direct-io -lm= --load-mode= -lzm= --lazy-mode= --repack -nr --no-repack \
         --warmup --no-warmup",
        Needless("dense weights are read at the start, and experts when they are needed"),
    ),
    flags(
        "-tb= --threads-batch= --threads-http= --prio= --prio-batch= --poll= --poll-batch= --numa= -C= --cpu-mask= \
         -Cr= --cpu-range= -Cb= --cpu-mask-batch= -Crb= --cpu-range-batch= --cpu-strict= --cpu-strict-batch=",
        Needless("--threads is the only setting for threads"),
    ),
    flags(
        "--cache-prompt --cache-reuse= -cram= --cache-ram= -kvu --kv-unified -no-kvu --no-kv-unified --swa-full -ctxcp= \
         --ctx-checkpoints= --swa-checkpoints= -cms= --checkpoint-min-step= --cache-idle-slots --no-cache-idle-slots \
         -sps= --slot-prompt-similarity= -dt= --defrag-thold= --slot-save-path=",
        Needless("conversations share one cache within --memory, which --state-dir keeps on disk"),
    ),
    flags("--context-shift --no-context-shift --keep=", Needless("a full context ends the answer, and never shifts")),
    flags(
        "-md= --model-draft= --spec-draft-model= -hfd= -hfrd= --hf-repo-draft= --spec-draft-hf= -ngld= --gpu-layers-draft= \
         --n-gpu-layers-draft= --spec-draft-ngl= -devd= --device-draft= -ctkd= --cache-type-k-draft= -ctvd= \
         --cache-type-v-draft= -cd= --ctx-size-draft= --draft= --draft-n= --draft-max= --draft-min= --draft-p-min= \
         --spec-draft-n-max= --spec-draft-n-min= --spec-draft-p-min= --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= \
         --spec-ngram-mod-n-match= --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits= --spec-default \
         --spec-ngram-simple-size-n= --spec-ngram-simple-size-m= --spec-ngram-map-k-size-n= --spec-ngram-map-k-size-m= \
         --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-size-m= --spec-draft-type-k= --spec-draft-type-v= \
         --spec-draft-device= --draft-n-min= -td= --threads-draft= -otd= -cmoed -ncmoed= -lcs= -lcd=",
        DRAFTS,
    ),
    flags("--metrics --slots --no-slots --props --ui --webui --no-ui --no-webui", SERVED),
    flags("-to= --timeout= --sse-ping-interval=", Needless("slow requests are kept alive, and never time out")),
    flags(
        "-v --verbose --log-verbose -lv= --verbosity= --log-verbosity= --log-disable --log-file= --log-colors? \
         --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --perf --no-perf --color? -co?",
        Needless("the log goes to standard error, and REDLITE_LOG sets its level"),
    ),
    flags("-cnv --conversation -i --interactive -st --single-turn", Needless("`chat` converses, and `run` answers once")),
    flags("--mmproj-offload --no-mmproj-offload", Needless("the vision tower takes memory only while it reads a picture")),
    flags("-mm=", Renamed("--mmproj")),
    flags("--mmproj-auto", Meaning::Default),
    flags("--no-escape --prefill-assistant -bs --backend-sampling", Meaning::Default),
    // These only tune samplers that are refused below if they are on.
    flags(
        "--xtc-threshold= --dry-base= --dry-allowed-length= --dry-penalty-last-n= --dry-sequence-breaker= \
         --adaptive-decay= --dynatemp-exp= --mirostat-lr= --mirostat-ent=",
        Meaning::Default,
    ),

    Flags { special: &[("0", Meaning::Default)], ..flags("--dry-multiplier= --xtc-probability= --dynatemp-range= --mirostat=", SAMPLER) },
    Flags { special: &[("1", Meaning::Default)], ..flags("--typical= --typical-p=", SAMPLER) },
    Flags { special: &[("-1", Meaning::Default)], ..flags("--top-nsigma= --top-n-sigma= --adaptive-target=", SAMPLER) },
    flags("--samplers= --sampler-seq= --sampling-seq=", Lacking("the order is penalties, top-k, temperature, top-p, min-p; leave it out")),
    flags("-l= --logit-bias= --ignore-eos --grammar= --grammar-file= --no-cache-prompt", Lacking("send its field in requests to `serve`")),
    flags("--chat-template= --no-jinja", Lacking("leave it out for the model's template, or write --chat-template-file FILE")),
    flags("-no-cnv --no-conversation", Lacking("write `run --raw`")),
    flags("-f= --file=", Lacking("pipe the file in: `redlite run MODEL < FILE`")),
    flags(
        "--rope-scaling= --rope-scale= --rope-freq-base= --rope-freq-scale= --yarn-orig-ctx= --yarn-ext-factor= \
         --yarn-attn-factor= --yarn-beta-slow= --yarn-beta-fast= --override-kv=",
        Lacking("such settings come from the model's file; leave it out, or use a file that has them"),
    ),
    flags("--lora= --lora-scaled=", Lacking("LoRA is not supported; merge the adapter into the model's file")),
    flags("--embedding --embeddings --rerank --reranking --pooling=", Lacking("there are no embeddings; keep llama-server for them")),
    flags("-mmu= --mmproj-url=", Lacking("download the file, and name it with --mmproj")),
    flags("-hft= --hf-token=", Lacking("set HF_TOKEN")),
    flags("--offline", Lacking("set HF_HUB_OFFLINE=1")),
    flags("--api-key-file=", Lacking("set REDLITE_API_KEY")),
    flags("--cors-origins=", Lacking("write --allow-origin ORIGIN for each")),
    flags("--ssl-key-file= --ssl-cert-file= --api-prefix= --path=", Lacking("use a reverse proxy, and name it with --allow-host")),
    flags("--models-dir= --models-preset= --models-max=", Lacking("name the models: `redlite serve MODEL MODEL...`")),
    flags("--rpc=", Lacking("a model runs on one machine; leave it out")),
    flags("-cl --cache-list", Lacking("write `redlite list`")),
    flags("--list-devices", Lacking("`redlite plan MODEL` names the device")),
    flags("--check-tensors", Lacking("write `redlite audit MODEL`")),
    flags("--reasoning-preserve --no-reasoning-preserve", Lacking("give the template's own variable in --chat-template-kwargs")),
    flags(
        "--gpt-oss-20b-default --gpt-oss-120b-default --fim-qwen-30b-default -dr= --docker-repo=",
        Lacking("name the model's repository with -hf"),
    ),
    flags(
        "-sp --special -e --escape --spm-infill --no-prefill-assistant --skip-chat-parsing --reasoning-budget-message= \
         --tools= -ag --agent --mcp-servers-config= --mcp-servers-json= --ui-mcp-proxy --webui-mcp-proxy --ui-config= \
         --webui-config= --ui-config-file= --webui-config-file= --media-path= --reuse-port --tags=",
        Lacking("there is no such feature; leave it out"),
    ),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flag_has_two_entries() {
        let names = TABLE.iter().flat_map(|flags| flags.names.split_whitespace());
        let mut names: Vec<_> = names.map(|name| name.trim_end_matches(['=', '?'])).collect();
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
