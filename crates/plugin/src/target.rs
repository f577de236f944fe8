//! The object that is named on the command line.

use std::fmt;

use crate::{cli::ObjectArgs, error::Error, kind::Kind};

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) kind: Kind,
    pub(crate) name: String,
}

impl Target {
    /// Checks that the object is of one of the `kinds` on which a command or a flag works.
    pub(crate) fn of_kind(self, what: &'static str, kinds: &'static [Kind]) -> Result<Self, Error> {
        if kinds.contains(&self.kind) {
            Ok(self)
        } else {
            Err(Error::WrongKind(what, kinds))
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.kind, self.name)
    }
}

impl TryFrom<&ObjectArgs> for Target {
    type Error = Error;

    fn try_from(named: &ObjectArgs) -> Result<Self, Error> {
        let (kind, name) = parse(&named.kind, named.name.as_deref())?;
        Ok(Self {
            kind,
            name: name.ok_or(Error::NoName(kind))?,
        })
    }
}

/// Parses `KIND`, `KIND/NAME` or `KIND NAME`.
pub(crate) fn parse(first: &str, second: Option<&str>) -> Result<(Kind, Option<String>), Error> {
    let (kind, name) = split(first, second)?;
    Ok((
        kind.parse()?,
        name.map(|name| validate_name("name", name)).transpose()?,
    ))
}

/// Splits `KIND`, `KIND/NAME` or `KIND NAME` into the kind and the name.
pub(crate) fn split<'a>(
    first: &'a str,
    second: Option<&'a str>,
) -> Result<(&'a str, Option<&'a str>), Error> {
    match (first.split_once('/'), second) {
        (Some(_), Some(_)) => Err(Error::TwoNames),
        (Some((kind, name)), None) => Ok((kind, Some(name))),
        (None, name) => Ok((first, name)),
    }
}

/// Parses the argument of a `command` that works only on sandboxes, so that the kind may be left out.
pub(crate) fn sandbox(command: &'static str, argument: &str) -> Result<Target, Error> {
    let (kind, name) = match argument.split_once('/') {
        Some((kind, name)) => (kind.parse()?, name),
        None => (Kind::BatchSandbox, argument),
    };
    let name = validate_name("name", name)?;
    Target { kind, name }.of_kind(command, &[Kind::BatchSandbox])
}

/// Validates a name, which errors call `what`. Names go into URLs and field selectors, where other
/// characters have special meanings.
pub(crate) fn validate_name(what: &'static str, name: &str) -> Result<String, Error> {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.starts_with(is_alphanumeric)
        && name.chars().all(|c| is_alphanumeric(c) || "-.".contains(c))
    {
        Ok(name.to_owned())
    } else {
        Err(Error::InvalidName {
            what,
            name: name.to_owned(),
        })
    }
}
