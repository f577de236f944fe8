//! Views of pods that add to [`PodView`](drover_core::pod::PodView).

/// Makes a type with a field `view: Arc<PodView>` a view of pods. Such a type has a cache of its own,
/// and can keep what it has parsed of labels and annotations once for each version.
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
