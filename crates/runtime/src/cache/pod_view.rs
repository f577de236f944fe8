//! Lets a controller cache pods as a type of its own, which wraps [`PodView`](drover_core::pod::PodView).

/// Implements kube's `Resource` for pods on a type with a field `view: Arc<PodView>`. Such a type can have
/// more fields, so that its labels and annotations are parsed only once for each version of a pod.
#[macro_export]
macro_rules! pod_view {
    ($type:ty) => {
        impl ::kube::Resource for $type {
            type DynamicType = ();
            type Scope = ::k8s_openapi::NamespaceResourceScope;

            fn kind((): &()) -> ::std::borrow::Cow<'_, str> {
                "Pod".into()
            }

            fn group((): &()) -> ::std::borrow::Cow<'_, str> {
                "".into()
            }

            fn version((): &()) -> ::std::borrow::Cow<'_, str> {
                "v1".into()
            }

            fn plural((): &()) -> ::std::borrow::Cow<'_, str> {
                "pods".into()
            }

            fn meta(&self) -> &::kube::core::ObjectMeta {
                &self.view.metadata
            }

            fn meta_mut(&mut self) -> &mut ::kube::core::ObjectMeta {
                &mut ::std::sync::Arc::make_mut(&mut self.view).metadata
            }
        }
    };
}
